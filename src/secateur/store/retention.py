"""What takes up the disks, and letting old checkpoints go where the operator asks for that."""

from contextlib import suppress

from sqlalchemy import Connection, case, exists, func, select

from secateur.store import assets as records
from secateur.store import shared_files
from secateur.store.database import now
from secateur.store.errors import InUseError, NotFoundError
from secateur.store.tables import assets, jobs, needs, workers

_AT_ONCE = 100


def stored_bytes(db: Connection) -> dict[str, int]:
    kind = case(
        (assets.c.checkpoint_of.is_not(None), "checkpoints"),
        (assets.c.lineage.is_not(None), "results"),
        else_="uploads",
    ).label("what")
    sizes = dict.fromkeys(("uploads", "results", "checkpoints"), 0)
    sizes |= {
        row[0]: int(row[1])
        for row in db.execute(select(kind, func.sum(assets.c.size)).group_by("what"))
    }
    unfinished = jobs.c.status.in_(("queued", "running")) & jobs.c.snapshot.is_not(None)
    snapshots = db.scalars(select(jobs.c.snapshot).where(unfinished))
    caches = db.scalars(select(workers.c.cache_bytes).where(workers.c.alive_until > now()))
    sizes["snapshots"] = sum(snapshot["blob"]["size"] for snapshot in snapshots)
    return sizes | {"caches": sum(caches) + shared_files.total_bytes(db)}


def expire_checkpoints(db: Connection, seconds: float) -> int:
    """Delete some checkpoints and candidates of that age which no unfinished job made or needs."""
    unfinished = jobs.c.status.in_(("queued", "running"))
    query = select(assets.c.id, assets.c.project).where(
        assets.c.checkpoint_of.is_not(None),
        assets.c.created_at < now() - seconds,
        ~exists().where(jobs.c.id == assets.c.checkpoint_of, unfinished),
        ~exists().where(needs.c.asset_id == assets.c.id),
    )
    old = db.execute(query.limit(_AT_ONCE)).all()
    for row in old:
        with suppress(InUseError, NotFoundError):  # a job has just cited it, or its user deleted it
            records.delete(db, row.project, "model", row.id)
    return len(old)
