"""Records of models and datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, Row, select

from secateur.spec.errors import InvalidRequestError
from secateur.store import blob_gc, names, projects
from secateur.store.blob_gc import Blob
from secateur.store.database import now
from secateur.store.errors import InUseError, NotFoundError
from secateur.store.paging import PageWindow, Rows
from secateur.store.settings import ServiceSettings
from secateur.store.tables import assets, is_id, jobs, needs

Kind = Literal["model", "dataset"]


def add(
    db: Connection, project: str, kind: Kind, asset_id: str, files: Mapping[str, Blob], **more: Any
) -> None:
    blob_gc.keep(db, files.values())
    values = {"status": "ready", "options": {}, "details": {}, "created_at": now(), **more}
    values |= {"id": asset_id, "project": project, "kind": kind, **_holding(files)}
    db.execute(assets.insert().values(folded_name=names.of_asset(values), **values))


def get(
    db: Connection,
    project: str,
    kind: Kind,
    asset_id: str,
    lock: Literal["share", "update"] | None = None,
) -> Row[Any]:
    """Fetch an asset. Another project's is not found, exactly as if it did not exist."""
    query = assets.select().filter_by(id=asset_id, project=project, kind=kind)
    if lock:
        query = query.with_for_update(read=lock == "share")
    if not is_id(asset_id) or (row := db.execute(query).first()) is None:
        raise NotFoundError(f"there is no {kind} {asset_id[:80]!r}; GET /v1/{kind}s lists them")
    return row


def page(
    db: Connection, project: str, kind: Kind, window: PageWindow, name: str | None = None
) -> Rows:
    query = names.containing(assets.select().filter_by(project=project, kind=kind), name)
    return window.fetch(db, query, newest_first=True)


def checkpoints(db: Connection, job_id: str, window: PageWindow) -> Rows:
    return window.fetch(db, assets.select().filter_by(checkpoint_of=job_id), newest_first=False)


def checkpoint_ids(db: Connection, job_id: str) -> dict[tuple[int, int], str]:
    """The latest of a job's checkpoints at each step and iteration."""
    query = select(assets.c.id, assets.c.lineage).filter_by(checkpoint_of=job_id)
    rows = db.execute(query.order_by(assets.c.id))
    return {(row.lineage["step"], row.lineage["iteration"]): row.id for row in rows}


def update(db: Connection, asset_id: str, **values: Any) -> None:
    db.execute(assets.update().filter_by(id=asset_id).values(values))


def replace_files(db: Connection, asset_id: str, files: Mapping[str, Blob], grace: float) -> None:
    """The files that it had are kept for `grace` seconds, or until it is deleted.

    Larger ones must fit the project's limit, since a download's size was not known at its start.
    """
    old = db.execute(assets.select().filter_by(id=asset_id)).one()
    if (more := _holding(files)["size"] - old.size) > 0:
        projects.check_storage(db, old.project, more)
    blob_gc.retire(db, old.files.values(), asset_id, grace)
    blob_gc.keep(db, files.values())
    update(db, asset_id, **_holding(files))


def _holding(files: Mapping[str, Blob]) -> dict[str, Any]:
    return {"files": files, "size": sum(blob["size"] for blob in files.values())}


def rename(db: Connection, project: str, kind: Kind, asset_id: str, name: str | None) -> Row[Any]:
    row = get(db, project, kind, asset_id, lock="update")
    update(db, asset_id, name=name, folded_name=names.of_asset({**row._mapping, "name": name}))
    return get(db, project, kind, asset_id)


def delete(db: Connection, project: str, kind: Kind, asset_id: str) -> None:
    get(db, project, kind, asset_id)
    # Delete its check job first: that stops it, and takes locks in the same order as a worker.
    db.execute(jobs.delete().filter_by(id=asset_id))
    row = get(db, project, kind, asset_id, lock="update")
    if user := db.scalar(select(needs.c.job_id).filter_by(asset_id=asset_id).limit(1)):
        raise InUseError(f"{user} still needs this {kind}; wait for that job, or cancel it")
    db.execute(assets.delete().filter_by(id=asset_id))
    blob_gc.discard(db, row.files.values())
    blob_gc.discard_retired(db, asset_id)


def permitted_path(path: str, settings: ServiceSettings) -> Path:
    """Resolve a dataset's path on this machine, and refuse one outside the data roots."""
    try:
        real = Path(path).resolve()
    except (OSError, RuntimeError):  # a loop of links
        real = None
    if real and Path(path).is_absolute() and any(map(real.is_relative_to, settings.data_roots)):
        return real
    raise InvalidRequestError(
        f"path: {path!r} is not an absolute path under a folder that the operator lists in "
        "SECATEUR_DATA_ROOTS; ask for it to be added, or upload the data"
    )
