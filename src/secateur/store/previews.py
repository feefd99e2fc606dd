"""The pictures and layers that a job or an upload's check leaves for pages and reports.

They are in a table apart, so that polling a job never reads them.
"""

from typing import Any

from sqlalchemy import Connection, select

from secateur.store.tables import is_id, jobs, previews


def add(db: Connection, job_id: str, content: dict[str, Any]) -> None:
    db.execute(previews.insert().values(job_id=job_id, content=content))


def get(db: Connection, project: str, job_id: str) -> dict[str, Any]:
    """The previews of a job or upload. Empty if there are none, or they are another project's."""
    query = select(previews.c.content).join(jobs).filter_by(id=job_id, project=project)
    return (db.scalar(query) if is_id(job_id) else None) or {}
