"""Child jobs, which build a search's trials, and the mailbox of each.

A child is a row of `jobs`, so it is scheduled, charged, leased and fenced like any job. It has one
attempt, and lives no longer than its parent's. Deleting its row fences it, and so ends it.

    no mailbox ── open ──▶ idle ── assign ──▶ task ── answer ──▶ answer ── clear ──▶ idle
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, or_, select

from secateur.spec.service import UNFINISHED, Failure
from secateur.store import shared_files
from secateur.store.database import now, upsert
from secateur.store.tables import jobs, mailboxes, new_id


def recruit(db: Connection, parent: Row[Any], count: int, machine: str, cores: int) -> list[str]:
    """Queue children until the running `parent` has `count`, and give the queue of each new one.

    They rank one priority below it, so they take no slot that a job of its own rank waits for.
    """
    on_gpus = parent.lane == "gpu"
    child = {
        "kind": "child",
        "parent": parent.id,
        "project": parent.project,
        "request": {**parent.request, "webhook": None},
        "queue": "cuda" if on_gpus else "cpu",
        "nice": parent.nice + 1,
        "gpus": parent.gpus,
        "cores": max(parent.cores, cores),
        "runtime": parent.runtime,
        "meter": parent.meter,
        "machine": machine,
        "status": "queued",
    }
    missing = count - sum(row.status in UNFINISHED for row in of(db, parent.id))
    for _ in range(missing):
        db.execute(jobs.insert().values(id=new_id("child"), created_at=now(), **child))
    return [child["queue"]] * missing


def of(db: Connection, parent_id: str) -> Sequence[Row[Any]]:
    """Each child's `id`, `status`, `worker`, `error` and `answer`.

    `ready` says that it has started up, and `task`, which is otherwise None, that it has one.
    """
    query = select(
        *jobs.c["id", "status", "worker", "error"],
        mailboxes.c.job_id.is_not(None).label("ready"),
        mailboxes.c.ticket.label("task"),
        mailboxes.c.answer,
    )
    query = query.outerjoin_from(jobs, mailboxes).where(jobs.c.parent == parent_id)
    rows: Sequence[Any] = db.execute(query.order_by(jobs.c.id)).all()
    return rows


def open_mailbox(db: Connection, child_id: str) -> None:
    db.execute(upsert(db, mailboxes).values(job_id=child_id).on_conflict_do_nothing())


def assign(db: Connection, child_id: str, ticket: str, task: str) -> None:
    free = or_(mailboxes.c.ticket.is_(None), mailboxes.c.ticket == ticket)
    box = mailboxes.update().filter_by(job_id=child_id).where(free)
    db.execute(box.values(ticket=ticket, task=task))


def unanswered(db: Connection, child_id: str) -> Row[str, str] | None:
    """The `ticket` and the `task` that wait for this child."""
    query = select(mailboxes.c.ticket, mailboxes.c.task).filter_by(job_id=child_id, answer=None)
    return db.execute(query.where(mailboxes.c.ticket.is_not(None))).first()


def answer(db: Connection, child_id: str, ticket: str, text: str) -> None:
    db.execute(mailboxes.update().filter_by(job_id=child_id, ticket=ticket).values(answer=text))


def clear(db: Connection, child_id: str) -> None:
    box = mailboxes.update().filter_by(job_id=child_id)
    db.execute(box.values(ticket=None, task=None, answer=None))


def end(db: Connection, child_id: str, reason: str, *, failed: bool) -> None:
    """Its row stays until its parent has read why, and taken any answer."""
    status, error = "failed" if failed else "cancelled", Failure(code="lost", detail=reason)
    ended = jobs.update().filter_by(id=child_id)
    db.execute(ended.values(status=status, error=error, lease_until=None))


def forget(db: Connection, child_id: str) -> None:
    db.execute(jobs.delete().filter_by(id=child_id))


def dismiss(db: Connection, parent_id: str) -> None:
    """End all of a job's children, and drop the files that they shared."""
    # In this order: a child that is sharing a file holds its own row until it has done so.
    db.execute(jobs.delete().filter_by(parent=parent_id))
    shared_files.drop_all(db, parent_id)
