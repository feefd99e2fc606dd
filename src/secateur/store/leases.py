"""The workers' operations on jobs: claiming, renewing the lease, fencing and requeueing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, exists, func, select

from secateur.spec.service import Failure, Hardware
from secateur.store import blob_gc, demands, journal
from secateur.store import jobs as records
from secateur.store.blob_gc import Blob
from secateur.store.database import now
from secateur.store.tables import assets, jobs, needs

MAX_CRASHES = 3
MAX_LAPSES = 5
"""Expired leases in a row. A snapshot resets the count, so a job that progresses survives."""

Setback = Literal["crash", "overflow", "lapse", "blameless"]
"""Why an attempt ended early. An overflow is a job that itself fills its worker's disk."""

_CODES = {"crash": "crashed", "overflow": "storage_full", "lapse": "worker_lost"}

_UNCHECKED_INPUT = exists().where(
    needs.c.job_id == jobs.c.id, needs.c.asset_id == assets.c.id, assets.c.status == "checking"
)
_RUNNABLE = (jobs.c.status == "queued") & ~_UNCHECKED_INPUT


class FencedError(Exception):
    """This attempt no longer owns its job, which was cancelled, deleted or given to another."""


@dataclass(frozen=True)
class Lane:
    """The work that one kind of slot on a worker may take."""

    queues: Sequence[str]
    hardware: Hardware
    free_gpus: int | None = None
    """None for slots that are not GPUs."""
    rivals: Sequence[Hardware] = ()
    """Workers with GPUs. CPU slots take only the `auto` jobs that none of them can."""

    def suits(self, queue: str) -> ColumnElement[bool]:
        own = demands.met_by(self.hardware, on_gpus=self.free_gpus is not None)
        rivals = self.rivals if queue == "auto" else ()
        return and_(jobs.c.queue == queue, own, *(~demands.met_by(r, on_gpus=True) for r in rivals))


def _oldest(condition: ColumnElement[bool]) -> Select[Any]:
    return select(jobs.c.id, jobs.c.gpus).where(_RUNNABLE, condition).order_by(jobs.c.id).limit(1)


def candidate(db: Connection, lane: Lane) -> str | None:
    """The oldest job for this lane. One that needs more GPUs than are free is not overtaken."""
    # One query to a queue, so that each is a single step along an index.
    heads = [row for queue in lane.queues for row in db.execute(_oldest(lane.suits(queue)))]
    oldest = min(heads, key=lambda row: row.id, default=None)
    if oldest is None or (lane.free_gpus is not None and oldest.gpus > lane.free_gpus):
        return None
    return oldest.id


def has_runnable(db: Connection, queue: str) -> bool:
    return db.execute(_oldest(jobs.c.queue == queue)).first() is not None


def claim(db: Connection, job_id: str, worker: str, lease_seconds: float) -> Row[Any] | None:
    """Start the job's next attempt, unless another worker has just done so."""
    take = jobs.update().filter_by(id=job_id, status="queued")
    job = db.execute(
        take.values(
            status="running",
            attempt=jobs.c.attempt + 1,
            worker=worker,
            lease_until=now() + lease_seconds,
            started_at=func.coalesce(jobs.c.started_at, now()),
        ).returning(jobs)
    ).first()
    if job is None:
        return None
    message = f"Attempt {job.attempt} started on {worker}"
    if job.snapshot:
        kept = job.snapshot["iterations"]
        db.execute(jobs.update().filter_by(id=job_id).values(resumed_from=kept))
        message += f", from a snapshot after {kept} optimiser steps"
    journal.write_points(db, job_id, kept=job.snapshot["points"] if job.snapshot else 0)
    journal.log(db, job_id, message)
    return job


def fence(db: Connection, attempt: Row[Any], **values: Any) -> Row[Any]:
    """Lock the job for this transaction and set `values`, if `attempt` still owns it.

    Every write of a worker starts here, so one that was presumed dead can change nothing.
    """
    owned = jobs.update().filter_by(id=attempt.id, attempt=attempt.attempt, status="running")
    job = db.execute(owned.values(status="running", **values).returning(jobs)).first()
    if job is None:
        raise FencedError(attempt.id)
    return job


def renew(db: Connection, attempt: Row[Any], lease_seconds: float, elapsed: float) -> None:
    fence(db, attempt, lease_until=now() + lease_seconds, seconds=attempt.seconds + elapsed)


def set_snapshot(db: Connection, job: Row[Any], blob: Blob, iterations: int, points: int) -> None:
    if job.snapshot and job.snapshot["blob"] == blob:
        return  # a retry of a commit whose answer was lost
    blob_gc.keep(db, [blob])
    blob_gc.discard(db, [job.snapshot["blob"]] if job.snapshot else [])
    snapshot = {"blob": blob, "iterations": iterations, "points": points}
    db.execute(jobs.update().filter_by(id=job.id).values(snapshot=snapshot, lapses=0))


def drop_snapshot(db: Connection, job: Row[Any]) -> None:
    blob_gc.discard(db, [job.snapshot["blob"]])
    db.execute(jobs.update().filter_by(id=job.id).values(snapshot=None, resumed_from=0))


def requeue(db: Connection, job: Row[Any], setback: Setback, reason: str) -> None:
    """Queue a locked job for another attempt, or fail it where that has been tried enough."""
    crashes = job.crashes + (setback in ("crash", "overflow"))
    lapses = job.lapses + (setback == "lapse")
    if crashes >= MAX_CRASHES or lapses >= MAX_LAPSES:
        detail = f"gave up after {job.attempt} attempts; in the last, {reason}"
        records.fail(db, job, Failure(code=_CODES[setback], detail=detail))
        return
    progress = job.progress and {**job.progress, "eta_seconds": None}
    again = jobs.update().filter_by(id=job.id).values(crashes=crashes, lapses=lapses)
    db.execute(again.values(status="queued", worker=None, lease_until=None, progress=progress))
    journal.log(db, job.id, f"Queued again: {reason}", "warning")


def expired(db: Connection) -> Sequence[Row[Any]]:
    """Lock and give the running jobs whose leases were not renewed."""
    query = jobs.select().where(jobs.c.status == "running", jobs.c.lease_until < now())
    return db.execute(query.with_for_update(skip_locked=True)).all()


def inputs(db: Connection, job: Row[Any]) -> dict[str, Row[Any]]:
    """The assets that a job reads, by id. A check reads its own upload."""
    ids = [job.id] if job.kind == "check" else select(needs.c.asset_id).filter_by(job_id=job.id)
    return {row.id: row for row in db.execute(assets.select().where(assets.c.id.in_(ids)))}
