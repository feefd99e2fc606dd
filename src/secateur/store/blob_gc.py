"""Garbage collection of blobs, safe against a crash between writing a blob and its record.

A blob is listed as garbage before it is written, and unlisted by the transaction that records it.
The transaction that deletes a record lists its blobs again. Only listed blobs are ever deleted, so
a service pointed at the wrong database cannot empty its bucket.
"""

from collections.abc import Iterable
from typing import TypedDict

from sqlalchemy import Connection

from secateur.store.database import now
from secateur.store.errors import StoreError
from secateur.store.tables import blob_gc


class Blob(TypedDict):
    """A stored file, as records point to it."""

    key: str
    size: int
    sha256: str


def expect(db: Connection, key: str, seconds: float) -> None:
    """List a blob about to be written, to be deleted unless it is kept within `seconds`."""
    db.execute(blob_gc.insert().values(key=key, due=now() + seconds))


def keep(db: Connection, blobs: Iterable[Blob]) -> None:
    for blob in blobs:
        struck = db.execute(
            blob_gc.delete().where(blob_gc.c.key == blob["key"], blob_gc.c.due > now())
        )
        if not struck.rowcount:
            raise StoreError("storing a file took so long that it was collected; try again")


def give_up(db: Connection, keys: Iterable[str]) -> None:
    """Make listed blobs due now. Those that were kept meanwhile are not touched."""
    db.execute(blob_gc.update().where(blob_gc.c.key.in_(list(keys))).values(due=0))


def discard(db: Connection, blobs: Iterable[Blob]) -> None:
    """List the blobs of a record that this transaction deletes."""
    if rows := [{"key": blob["key"], "due": 0} for blob in blobs]:
        db.execute(blob_gc.insert(), rows)


def retire(db: Connection, blobs: Iterable[Blob], asset_id: str, seconds: float) -> None:
    """List blobs that an asset no longer points to, but that a backup under way may still need."""
    for blob in blobs:
        db.execute(blob_gc.insert().values(key=blob["key"], due=now() + seconds, asset_id=asset_id))


def discard_retired(db: Connection, asset_id: str) -> None:
    db.execute(blob_gc.update().filter_by(asset_id=asset_id).values(due=0))


def due(db: Connection, limit: int) -> list[str]:
    query = blob_gc.select().where(blob_gc.c.due <= now()).limit(limit)
    return [row.key for row in db.execute(query)]


def forget(db: Connection, keys: Iterable[str]) -> None:
    db.execute(blob_gc.delete().where(blob_gc.c.key.in_(list(keys))))
