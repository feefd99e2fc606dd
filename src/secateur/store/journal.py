"""A job's log and its series, each numbered from 1.

Writers hold the job's row, so a reader that goes on from the last number it saw misses nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select

from secateur.spec.events import Point
from secateur.store.database import now
from secateur.store.paging import PageWindow, Rows
from secateur.store.tables import events, jobs, points


def log(
    db: Connection, job_id: str, message: str, level: str = "info", step: int | None = None
) -> None:
    last = select(func.coalesce(func.max(events.c.id), 0)).where(events.c.job_id == job_id)
    db.execute(
        events.insert().values(
            job_id=job_id,
            id=last.scalar_subquery() + 1,
            time=now(),
            level=level,
            step=step,
            message=message,
        )
    )


def write_points(db: Connection, job_id: str, kept: int, new: Sequence[Point] = ()) -> None:
    """Replace whatever follows the first `kept` points: a retry or a resumed job repeats none."""
    db.execute(points.delete().where(points.c.job_id == job_id, points.c.id > kept))
    if rows := [{"job_id": job_id, "id": n, **vars(p)} for n, p in enumerate(new, kept + 1)]:
        db.execute(points.insert(), rows)


def read_log(db: Connection, job_id: str, window: PageWindow) -> Rows:
    return window.fetch(db, events.select().where(events.c.job_id == job_id), newest_first=False)


def read_points(db: Connection, job_id: str, window: PageWindow) -> Rows:
    return window.fetch(db, points.select().where(points.c.job_id == job_id), newest_first=False)


def latest(db: Connection, job_ids: Iterable[str]) -> Sequence[Row[str, str, Any, int]]:
    """Each job's id, status and progress, and the number of the last line of its log."""
    last = select(func.max(events.c.id)).where(events.c.job_id == jobs.c.id).scalar_subquery()
    query = select(jobs.c.id, jobs.c.status, jobs.c.progress, last)
    return db.execute(query.where(jobs.c.id.in_(list(job_ids)))).all()
