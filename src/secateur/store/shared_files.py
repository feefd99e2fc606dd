"""The cache that a search shares with its children. It lasts as long as they do."""

from sqlalchemy import ColumnElement, Connection, func, select

from secateur.store import blob_gc
from secateur.store.blob_gc import Blob
from secateur.store.database import now, upsert
from secateur.store.tables import shared_files


def find(db: Connection, job_id: str, name: str) -> Blob | None:
    return db.scalar(select(shared_files.c.blob).filter_by(job_id=job_id, name=name))


def add(db: Connection, job_id: str, name: str, blob: Blob, most_bytes: int) -> None:
    """In place of any file of that name. The oldest go beyond `most_bytes`."""
    if find(db, job_id, name) == blob:
        return  # a retry of a commit whose answer was lost
    _drop(db, job_id, shared_files.c.name == name)
    row = {"job_id": job_id, "name": name, "blob": blob, "size": blob["size"], "created_at": now()}
    new = upsert(db, shared_files).values(row).on_conflict_do_nothing()
    if db.scalar(new.returning(shared_files.c.name)):  # or another has just added the same
        blob_gc.keep(db, [blob])
    newest_first = shared_files.c.created_at.desc()
    held = func.sum(shared_files.c.size).over(order_by=newest_first).label("held")
    sums = select(shared_files.c.name, held).filter_by(job_id=job_id).subquery()
    _drop(db, job_id, shared_files.c.name.in_(select(sums.c.name).where(sums.c.held > most_bytes)))


def drop_all(db: Connection, job_id: str) -> None:
    _drop(db, job_id)


def total_bytes(db: Connection) -> int:
    return int(db.scalar(select(func.sum(shared_files.c.size))) or 0)


def _drop(db: Connection, job_id: str, *which: ColumnElement[bool]) -> None:
    dropped = shared_files.delete().filter_by(job_id=job_id).where(*which)
    blob_gc.discard(db, db.scalars(dropped.returning(shared_files.c.blob)).all())
