"""Projects' shares and use, priorities, child jobs, webhooks, limited keys, and sizes on disk.

Every project starts with no use and no limit, and every job with the default priority.
"""

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    Text,
    bindparam,
    column,
    false,
    select,
    table,
)

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "projects",
        Column("name", Text, primary_key=True),
        Column("weight", Double, nullable=False, server_default="1"),
        Column("max_running", Integer),
        Column("max_stored", BigInteger),
        Column("webhook_secret", Text),
    )
    op.execute(
        "INSERT INTO projects (name) SELECT project FROM keys"
        " UNION SELECT project FROM assets UNION SELECT project FROM jobs"
    )
    op.create_table(
        "usage",
        Column("project", Text, primary_key=True),
        Column("lane", Text, primary_key=True),
        Column("seconds", Double, nullable=False),
        Column("as_of", Double, nullable=False),
    )
    op.create_table(
        "outbox",
        Column("id", Text, primary_key=True),
        Column("project", Text, nullable=False),
        Column("url", Text, nullable=False),
        Column("body", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("due", Double, nullable=False),
    )
    op.create_index("outbox_by_due", "outbox", ["due"])
    op.create_table(
        "searches",
        Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("step", Integer, primary_key=True, autoincrement=False),
        Column("log", JSON, nullable=False),
    )
    op.create_table(
        "mailboxes",
        Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("ticket", Text),
        Column("task", Text),
        Column("answer", Text),
    )
    op.create_table(
        "shared_files",
        Column("job_id", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("blob", JSON, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("created_at", Double, nullable=False),
    )

    op.add_column("jobs", Column("nice", Integer, nullable=False, server_default="0"))
    op.add_column("jobs", Column("lane", Text))
    op.add_column("jobs", Column("machine", Text))
    op.add_column("jobs", Column("parent", Text))
    op.create_index("jobs_by_parent", "jobs", ["parent"])
    op.drop_index("jobs_by_queue", "jobs")
    op.create_index("jobs_by_turn", "jobs", ["status", "queue", "project", "nice", "id"])
    op.add_column("keys", Column("read_only", Boolean, nullable=False, server_default=false()))
    op.add_column("keys", Column("expires_at", Double))
    op.add_column("workers", Column("cache_bytes", BigInteger, nullable=False, server_default="0"))

    op.add_column("assets", Column("size", BigInteger, nullable=False, server_default="0"))
    db, assets = op.get_bind(), table("assets", column("id"), column("files", JSON), column("size"))
    sizes = [
        {"key": row.id, "size": sum(blob["size"] for blob in row.files.values())}
        for row in db.execute(select(assets))
    ]
    if sizes:
        db.execute(assets.update().where(assets.c.id == bindparam("key")), sizes)
