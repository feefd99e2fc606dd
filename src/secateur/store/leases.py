"""The workers' operations on jobs: claiming, renewing the lease, fencing and requeueing."""

from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, func, select

from secateur.spec.service import Failure
from secateur.store import blob_gc, children, journal, projects, scheduling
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

_CLAIM_SECONDS = 1
"""Charged at once, so that slots which come free together go to different projects."""


class FencedError(Exception):
    """This attempt no longer owns its job, which was cancelled, deleted or given to another."""


def claim(
    db: Connection, job_id: str, worker: str, lane: str, lease_seconds: float
) -> Row[Any] | None:
    """Start the job's next attempt, unless another worker has just taken it or its place."""
    project = db.scalar(select(jobs.c.project).filter_by(id=job_id).where(jobs.c.kind != "check"))
    if project and not projects.may_start_a_job(db, project):
        return None
    take = jobs.update().filter_by(id=job_id, status="queued")
    job = db.execute(
        take.values(
            status="running",
            attempt=jobs.c.attempt + 1,
            worker=worker,
            lane=lane,
            lease_until=now() + lease_seconds,
            started_at=func.coalesce(jobs.c.started_at, now()),
        ).returning(jobs)
    ).first()
    if job is None:
        return None
    scheduling.charge(db, job, _CLAIM_SECONDS)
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
    job, seconds = fence(db, attempt, lease_until=now() + lease_seconds), attempt.seconds + elapsed
    db.execute(jobs.update().filter_by(id=job.id).values(seconds=seconds))
    scheduling.charge(db, job, seconds - job.seconds)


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
    if job.parent:  # which asks for another child, if it still has work for one
        children.end(db, job.id, reason, failed=setback != "blameless")
        return
    children.dismiss(db, job.id)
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
    """The assets that a job reads, by id: a check its own upload, and a child its parent's."""
    needed = select(needs.c.asset_id).filter_by(job_id=job.parent or job.id)
    ids = [job.id] if job.kind == "check" else needed
    return {row.id: row for row in db.execute(assets.select().where(assets.c.id.in_(ids)))}
