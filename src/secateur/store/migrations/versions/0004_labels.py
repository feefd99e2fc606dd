"""What jobs made is searched by the name that it is shown under."""

from alembic import op
from sqlalchemy import JSON, bindparam, column, select, table

from secateur.store import names

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    documents = (column(name, JSON) for name in ("options", "details", "files", "lineage"))
    assets = table("assets", column("id"), column("name"), column("folded_name"), *documents)
    db = op.get_bind()
    rows = db.execute(select(assets))
    if values := [{"key": row.id, "folded_name": names.of_asset(row._mapping)} for row in rows]:
        db.execute(assets.update().where(assets.c.id == bindparam("key")), values)
