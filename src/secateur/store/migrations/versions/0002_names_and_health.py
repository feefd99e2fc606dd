"""Names to search by, what a job asks of its worker, workers' health, and whose garbage is whose.

Jobs that are already queued ask nothing, so any worker may take them, as when they were accepted.
"""

from alembic import op
from sqlalchemy import JSON, Column, Integer, Text, bindparam, column, select, table

from secateur.store import names

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", Column("cores", Integer, nullable=False, server_default="1"))
    op.add_column("jobs", Column("runtime", Text))
    op.add_column("jobs", Column("meter", Text))
    op.add_column("workers", Column("trouble", Text))
    op.add_column("litter", Column("asset_id", Text))

    db = op.get_bind()
    assets = table("assets", column("id"), column("name"), column("options", JSON))
    jobs = table("jobs", column("id"), column("kind"), column("request", JSON))
    _name("assets", {row.id: names.of_asset(row._mapping) for row in db.execute(select(assets))})
    submitted = db.execute(select(jobs).filter_by(kind="job"))
    _name("jobs", {row.id: names.of_job(row.request) for row in submitted})


def _name(records: str, folded: dict[str, str]) -> None:
    op.add_column(records, Column("folded_name", Text))
    rows = table(records, column("id"), column("folded_name"))
    if values := [{"key": key, "folded_name": name} for key, name in folded.items()]:
        op.get_bind().execute(rows.update().where(rows.c.id == bindparam("key")), values)
