"""API keys. Only their digests are stored."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select

from secateur.spec.errors import InvalidRequestError
from secateur.store.database import now
from secateur.store.errors import NotFoundError
from secateur.store.tables import keys, new_id

DEFAULT_PROJECT = "default"
"""Owns what is made while there are no keys."""

_ANY = select(keys.c.id).limit(1)
_PROJECT = select(keys.c.project).where(
    keys.c.digest == bindparam("digest"), keys.c.revoked_at.is_(None)
)


def _digest(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow hash would only slow every request.
    return hashlib.sha256(secret.encode()).hexdigest()


def create(db: Connection, project: str) -> tuple[str, str]:
    """A new key's id and its secret."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", project):
        raise InvalidRequestError(
            f"{project!r} cannot name a project; use up to 64 letters, digits, '.', '_' or '-'"
        )
    key_id, secret = new_id("key"), f"sct_{secrets.token_urlsafe(32)}"
    db.execute(
        keys.insert().values(id=key_id, project=project, digest=_digest(secret), created_at=now())
    )
    return key_id, secret


def revoke(db: Connection, key: str) -> None:
    """Revoke by id or by secret: whoever finds a leaked key has only the latter."""
    named = (keys.c.id == key) | (keys.c.digest == _digest(key))
    revoked_at = func.coalesce(keys.c.revoked_at, now())
    if not db.execute(keys.update().where(named).values(revoked_at=revoked_at)).rowcount:
        raise NotFoundError("there is no such key; `secateur keys list` shows their ids")


def every(db: Connection) -> Sequence[Row[Any]]:
    return db.execute(keys.select().order_by(keys.c.id)).all()


def required(db: Connection) -> bool:
    """Whether a key was ever made. Revoking the last one must not open the service."""
    return db.scalar(_ANY) is not None


def revision(db: Connection) -> int:
    """A number that grows whenever a key is made or revoked."""
    return db.execute(select(func.count(keys.c.id) + func.count(keys.c.revoked_at))).scalar_one()


def project_of(db: Connection, secret: str) -> str | None:
    return db.scalar(_PROJECT, {"digest": _digest(secret)})
