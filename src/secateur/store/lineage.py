"""Where a model or a dataset came from, and what of that outlives a deletion."""

from typing import Any

from sqlalchemy import Connection, Row, select

from secateur.store import assets, previews, tables


def trace(db: Connection, asset: Row[Any]) -> list[str | None]:
    """Ids from the first upload down to `asset`, with the job between each two.

    A job and what it made each name the job's input, so the line holds while one of them is left.
    Where both are gone, None stands for the gap between the uncompressed ancestor and the rest.
    """
    line: list[str | None] = [asset.id]
    current, ancestor = asset.id, None
    while True:
        row = _find(db, asset.project, current)
        origin = row.lineage if row else _origin_by_job(db, asset.project, asset.kind, current)
        if origin and origin[asset.kind]:
            current, ancestor = origin[asset.kind], origin.get("ancestor") or ancestor
            line += [origin["job"], current]
        elif row is None and ancestor and ancestor not in line:
            current = ancestor
            line += [None, current]
        else:
            return line[::-1]


def previews_of(db: Connection, project: str, record_id: str) -> dict[str, Any]:
    """The previews of a job, an upload, or a job's result. A checkpoint has none."""
    asset = _find(db, project, record_id)
    if asset is None or asset.lineage is None:
        return previews.get(db, project, record_id)
    if asset.lineage["step"] is not None:
        return {}
    return asset.details.get("previews") or previews.get(db, project, asset.lineage["job"])


def hand_down(db: Connection, job: Row[Any]) -> None:
    """Leave the previews that describe a job's results with them, before the job is deleted."""
    shown = previews.get(db, job.project, job.id)
    for kind, keys in (("model", {"layers"}), ("dataset", {"strips", "legend"})):
        made = _find(db, job.project, (job.result or {}).get(kind) or "")
        if made and made.lineage and made.lineage["job"] == job.id:
            kept = {key: shown[key] for key in keys & shown.keys()}
            assets.update(db, made.id, details={**made.details, "previews": kept})


def _find(db: Connection, project: str, asset_id: str) -> Row[Any] | None:
    query = tables.assets.select().filter_by(id=asset_id, project=project)
    return db.execute(query).first() if tables.is_id(asset_id) else None


def _origin_by_job(db: Connection, project: str, kind: str, asset_id: str) -> dict[str, Any] | None:
    """The lineage of a deleted asset, as far as the job that made it tells."""
    jobs = tables.jobs
    query = select(jobs.c.id, jobs.c.request).filter_by(project=project, kind="job")
    # A job that changes nothing gives its input as its result.
    for job in db.execute(query.where(jobs.c.result[kind].as_string() == asset_id)).all():
        if job.request[kind] != asset_id:
            return {"job": job.id, kind: job.request[kind]}
    return None
