"""What the operator allows each project, and how much of it the project takes."""

import base64
import re
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import ByteSize, Field
from sqlalchemy import Connection, Row, func, select

from secateur.spec.base import Spec
from secateur.spec.errors import InvalidRequestError
from secateur.store.database import upsert
from secateur.store.errors import NotFoundError, QuotaError
from secateur.store.tables import assets, jobs, projects

RUNNING = (
    select(func.count())
    .where(jobs.c.project == projects.c.name, jobs.c.status == "running", jobs.c.kind != "check")
    .correlate(projects)
    .scalar_subquery()
)
"""A column of `projects`: how many jobs each has running, children included."""
AT_LIMIT = projects.c.max_running.is_not(None) & (projects.c.max_running <= RUNNING)

_STORED = (
    select(func.coalesce(func.sum(assets.c.size), 0))
    .where(assets.c.project == projects.c.name)
    .scalar_subquery()
)


class Allowance(Spec):
    """A project's share, and its limits. None is no limit."""

    weight: float = Field(default=1, ge=0.001, le=1000)
    max_running: int | None = Field(default=None, ge=0, lt=2**31)
    max_stored: ByteSize | None = Field(default=None, lt=2**63)


def ensure(db: Connection, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InvalidRequestError(
            f"{name!r} cannot name a project; use up to 64 letters, digits, '.', '_' or '-'"
        )
    db.execute(upsert(db, projects).values(name=name).on_conflict_do_nothing())


def update(db: Connection, name: str, **values: Any) -> Row[Any]:
    change = projects.update().filter_by(name=name).values(name=name, **values)
    if (project := db.execute(change.returning(projects)).first()) is None:
        raise NotFoundError(f"there is no project {name!r}; `secateur projects list` shows them")
    return project


def every(db: Connection) -> Sequence[Row[Any]]:
    query = select(projects, RUNNING.label("running"), _STORED.label("stored"))
    return db.execute(query.order_by(projects.c.name)).all()


def may_start_a_job(db: Connection, name: str) -> bool:
    """A project that has a limit stays locked, so that two workers do not take its last place."""
    limited = (
        select(projects.c.name).filter_by(name=name).where(projects.c.max_running.is_not(None))
    )
    if db.scalar(limited.with_for_update()) is None:
        return True
    return not db.scalar(select(AT_LIMIT).where(projects.c.name == name))


def check_storage(db: Connection, name: str, more: int = 0) -> None:
    """Refuse `more` bytes, or any new work, past the project's limit."""
    limit = projects.c.max_stored
    query = select(limit, _STORED.label("stored")).filter_by(name=name).where(limit.is_not(None))
    if (row := db.execute(query).first()) and row.stored + more > row.max_stored:
        adding = f", and this would add {more:,}" if more else ""
        raise QuotaError(
            f"this project may store {row.max_stored:,} bytes; it has {row.stored:,}{adding}. "
            "Delete models or datasets, or ask the operator for more"
        )


def webhook_secret(db: Connection, name: str) -> str:
    """Made at its first use, in the form that Standard Webhooks gives it."""
    new = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    return update(
        db, name, webhook_secret=func.coalesce(projects.c.webhook_secret, new)
    ).webhook_secret
