"""API keys. Only their digests are stored."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select

from secateur.store import projects
from secateur.store.database import now
from secateur.store.errors import NotFoundError
from secateur.store.tables import keys, new_id

DEFAULT_PROJECT = "default"
"""Owns what is made while there are no keys."""

_ANY = select(keys.c.id).limit(1)
_EXPIRED = keys.c.expires_at.is_not(None) & (keys.c.expires_at <= now())
_VALID = keys.c.revoked_at.is_(None) & ~_EXPIRED
_FIND = select(keys.c.project, keys.c.read_only).where(keys.c.digest == bindparam("digest"), _VALID)


def _digest(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow hash would only slow every request.
    return hashlib.sha256(secret.encode()).hexdigest()


def create(
    db: Connection, project: str, *, read_only: bool = False, seconds: float | None = None
) -> tuple[str, str]:
    """A new key's id and its secret. It expires after `seconds`, or never."""
    projects.ensure(db, project)
    key_id, secret = new_id("key"), f"sct_{secrets.token_urlsafe(32)}"
    new = keys.insert().values(id=key_id, project=project, digest=_digest(secret), created_at=now())
    expires_at = None if seconds is None else now() + seconds
    db.execute(new.values(read_only=read_only, expires_at=expires_at))
    return key_id, secret


def revoke(db: Connection, key: str) -> None:
    """Revoke by id or by secret: whoever finds a leaked key has only the latter."""
    named = (keys.c.id == key) | (keys.c.digest == _digest(key))
    revoked_at = func.coalesce(keys.c.revoked_at, now())
    if not db.execute(keys.update().where(named).values(revoked_at=revoked_at)).rowcount:
        raise NotFoundError("there is no such key; `secateur keys list` shows their ids")


def every(db: Connection) -> Sequence[Row[Any]]:
    return db.execute(select(keys, _EXPIRED.label("expired")).order_by(keys.c.id)).all()


def required(db: Connection) -> bool:
    """Whether a key was ever made. Revoking the last one must not open the service."""
    return db.scalar(_ANY) is not None


def revision(db: Connection) -> int:
    """A number that grows whenever a key is made, is revoked or expires."""
    counts = select(func.count(keys.c.id) + func.count(keys.c.id).filter(~_VALID))
    return db.execute(counts).scalar_one()


def find(db: Connection, secret: str) -> Row[str, bool] | None:
    """A valid key's `project`, and whether it is `read_only`."""
    return db.execute(_FIND, {"digest": _digest(secret)}).first()
