"""This machine's processor, found without torch."""

import os
import platform
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    return cpu_info("model name") or platform.processor() or platform.machine()


def cpu_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_info(field: str) -> str:
    """Empty where the system does not say."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((s.partition(":")[2].strip() for s in lines if s.startswith(field)), "")
    return ""
