"""Webhooks that are yet to be delivered. Each is written by the transaction that ends its job."""

from collections.abc import Sequence
from typing import Any

import pydantic_core
from sqlalchemy import Connection, Row, func, select

from secateur.store.database import moment, now
from secateur.store.tables import new_id, outbox

MAX_ATTEMPTS = 83
"""Three days' worth, with pauses that double up to `_LONGEST_PAUSE`."""

_LONGEST_PAUSE = 3600
_DUE = outbox.c.due <= now()


def announce(db: Connection, job: Row[Any]) -> None:
    """For a job that has just ended."""
    result = job.result or {}
    data = {"id": job.id, "name": job.request["name"], "status": job.status, "error": job.error}
    data |= {field: result.get(field) for field in ("model", "dataset", "accepted", "verdict")}
    data["unmet"] = result.get("unmet", ())
    event = {"type": f"job.{job.status}", "timestamp": moment(job.finished_at), "data": data}
    message = {"url": job.request["webhook"], "body": pydantic_core.to_json(event).decode()}
    new = outbox.insert().values(id=new_id("msg"), project=job.project, attempts=0, due=now())
    db.execute(new.values(message))


def any_due(db: Connection) -> bool:
    return db.scalar(select(outbox.c.id).where(_DUE).limit(1)) is not None


def take(db: Connection, count: int, seconds: float) -> Sequence[Row[Any]]:
    """Messages to send now. If their sender dies, they are due again after `seconds`."""
    due = select(outbox.c.id).where(_DUE).order_by(outbox.c.due).limit(count)
    ids = db.scalars(due.with_for_update(skip_locked=True)).all()
    taken = outbox.update().where(outbox.c.id.in_(ids))
    taken = taken.values(attempts=outbox.c.attempts + 1, due=now() + seconds)
    return db.execute(taken.returning(outbox)).all()


def postpone(db: Connection, message: Row[Any]) -> None:
    pause = min(2**message.attempts, _LONGEST_PAUSE)
    db.execute(outbox.update().filter_by(id=message.id).values(due=now() + pause))


def remove(db: Connection, message: Row[Any]) -> None:
    db.execute(outbox.delete().filter_by(id=message.id))


def pending(db: Connection) -> int:
    return db.execute(select(func.count()).select_from(outbox)).scalar_one()
