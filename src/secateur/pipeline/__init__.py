"""Running a job: its checks, steps, progress, snapshots and result."""

from secateur.pipeline.execution import execute

__all__ = ["execute"]
