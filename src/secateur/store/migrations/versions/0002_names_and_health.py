"""Names to search by, what a job asks of its worker, workers' health, and whose garbage is whose.

Jobs that are already queued ask nothing, so any worker may take them, as when they were accepted.
"""

from alembic import op
from sqlalchemy import JSON, Column, Integer, Text, bindparam, column, select, table

from secateur.store.names import folded

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", Column("cores", Integer, nullable=False, server_default="1"))
    op.add_column("jobs", Column("runtime", Text))
    op.add_column("jobs", Column("meter", Text))
    op.add_column("workers", Column("trouble", Text))
    op.add_column("litter", Column("asset_id", Text))

    db = op.get_bind()
    names = {"assets": column("name"), "jobs": column("request", JSON)["name"].as_string()}
    for records, name in names.items():
        op.add_column(records, Column("folded_name", Text))
        rows = table(records, column("id"), column("folded_name"))
        named = db.execute(select(rows.c.id, name).where(name.is_not(None)))
        if values := [{"key": key, "folded_name": folded(text)} for key, text in named]:
            db.execute(rows.update().where(rows.c.id == bindparam("key")), values)
