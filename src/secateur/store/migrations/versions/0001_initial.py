"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Index, Integer, Text

revision = "0001"
down_revision = None


def _columns(nullable: bool, **types: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable) for name, kind in types.items()]


def _job() -> Column[str]:
    return Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    op.create_table(
        "keys",
        Column("id", Text, primary_key=True),
        *_columns(False, project=Text, digest=Text, created_at=Double),
        *_columns(True, revoked_at=Double),
        Index("keys_by_digest", "digest", unique=True),
    )
    op.create_table(
        "assets",
        Column("id", Text, primary_key=True),
        *_columns(False, project=Text, kind=Text, status=Text, created_at=Double),
        *_columns(False, options=JSON, details=JSON, files=JSON),
        *_columns(True, name=Text, error=JSON, lineage=JSON, checkpoint_of=Text),
        Index("assets_by_project", "project", "kind", "id"),
        Index("assets_by_job", "checkpoint_of", "id"),
    )
    op.create_table(
        "jobs",
        Column("id", Text, primary_key=True),
        *_columns(False, project=Text, kind=Text, queue=Text, gpus=Integer, status=Text),
        *_columns(False, attempt=Integer, crashes=Integer, lapses=Integer, seconds=Double),
        *_columns(False, resumed_from=BigInteger, created_at=Double, request=JSON),
        *_columns(True, idempotency_key=Text, fingerprint=Text, worker=Text),
        *_columns(True, lease_until=Double, started_at=Double, finished_at=Double),
        *_columns(True, snapshot=JSON, progress=JSON, error=JSON, result=JSON),
        Index("jobs_by_project", "project", "kind", "id"),
        Index("jobs_by_status", "project", "status", "kind", "id"),
        Index("jobs_by_queue", "status", "queue", "id"),
        Index("jobs_by_idempotency_key", "project", "idempotency_key", unique=True),
    )
    op.create_table(
        "needs",
        _job(),
        Column("asset_id", Text, ForeignKey("assets.id"), primary_key=True),
        Index("needs_by_asset", "asset_id"),
    )
    op.create_table(
        "events",
        _job(),
        Column("id", Integer, primary_key=True, autoincrement=False),
        *_columns(False, time=Double, level=Text, message=Text),
        *_columns(True, step=Integer),
    )
    op.create_table(
        "points",
        _job(),
        Column("id", Integer, primary_key=True, autoincrement=False),
        *_columns(False, step=Integer, iteration=BigInteger, values=JSON),
    )
    op.create_table("exhibits", _job(), *_columns(False, content=JSON))
    op.create_table(
        "workers",
        Column("id", Text, primary_key=True),
        *_columns(False, host=Text, hardware=JSON, gpus=Integer),
        *_columns(False, seen_at=Double, alive_until=Double),
    )
    op.create_table("litter", Column("key", Text, primary_key=True), *_columns(False, due=Double))
