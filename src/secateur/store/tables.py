"""The schema. A change here needs a migration in migrations/versions/."""

import re
import secrets
import time
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    false,
)

metadata = MetaData()
Json = JSON(none_as_null=True)

_ID = re.compile(r"[a-z]+_[0-9a-f]{26}")


def new_id(kind: str) -> str:
    """An id that sorts by its time of making, so that ids alone order and page every list."""
    return f"{kind}_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def _required(name: str, *args: Any, **kwargs: Any) -> Column[Any]:
    return Column(name, *args, nullable=False, **kwargs)


def _job() -> Column[str]:
    return Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


# Times are seconds since the epoch, on the database's clock.

projects = Table(
    "projects",
    metadata,
    Column("name", Text, primary_key=True),
    _required("weight", Double, server_default="1"),
    Column("max_running", Integer),
    Column("max_stored", BigInteger),
    Column("webhook_secret", Text),
)

# How long each project has lately held each kind of slot.
usage = Table(
    "usage",
    metadata,
    Column("project", Text, primary_key=True),
    Column("lane", Text, primary_key=True),
    _required("seconds", Double),
    _required("as_of", Double),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    _required("project", Text),
    _required("digest", Text),
    _required("created_at", Double),
    Column("revoked_at", Double),
    Column("expires_at", Double),
    _required("read_only", Boolean, server_default=false()),
    Index("keys_by_digest", "digest", unique=True),
)

# Models and datasets.
assets = Table(
    "assets",
    metadata,
    Column("id", Text, primary_key=True),
    _required("project", Text),
    _required("kind", Text),
    Column("name", Text),
    Column("folded_name", Text),
    _required("status", Text),
    Column("error", Json),
    _required("options", Json),
    _required("details", Json),
    _required("files", Json),
    _required("size", BigInteger, server_default="0"),
    Column("lineage", Json),
    Column("checkpoint_of", Text),
    _required("created_at", Double),
    Index("assets_by_project", "project", "kind", "id"),
    Index("assets_by_job", "checkpoint_of", "id"),
)

# Users' jobs (kind "job"), the checks of uploads (kind "check", under the upload's id), and the
# children of searches (kind "child"). Nothing of a child has a foreign key to its parent: that
# would lock the two rows in both orders.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    _required("project", Text),
    _required("kind", Text),
    _required("request", Json),
    Column("folded_name", Text),
    Column("idempotency_key", Text),
    Column("fingerprint", Text),
    _required("queue", Text),
    _required("nice", Integer, server_default="0"),  # minus its priority, to sort like its id
    _required("gpus", Integer),
    _required("cores", Integer, server_default="1"),
    Column("runtime", Text),
    Column("meter", Text),
    Column("machine", Text),
    Column("parent", Text),
    _required("status", Text),
    _required("attempt", Integer, default=0),
    _required("crashes", Integer, default=0),
    _required("lapses", Integer, default=0),
    _required("seconds", Double, default=0),
    Column("worker", Text),
    Column("lane", Text),
    Column("lease_until", Double),
    Column("snapshot", Json),
    _required("resumed_from", BigInteger, default=0),
    Column("progress", Json),
    Column("error", Json),
    Column("result", Json),
    _required("created_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    Index("jobs_by_project", "project", "kind", "id"),
    Index("jobs_by_status", "project", "status", "kind", "id"),
    Index("jobs_by_turn", "status", "queue", "project", "nice", "id"),
    Index("jobs_by_parent", "parent"),
    Index("jobs_by_idempotency_key", "project", "idempotency_key", unique=True),
)

# The inputs of unfinished jobs. The foreign key is what keeps them from being deleted.
needs = Table(
    "needs",
    metadata,
    _job(),
    Column("asset_id", Text, ForeignKey("assets.id"), primary_key=True),
    Index("needs_by_asset", "asset_id"),
)

events = Table(
    "events",
    metadata,
    _job(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    _required("time", Double),
    _required("level", Text),
    Column("step", Integer),
    _required("message", Text),
)

points = Table(
    "points",
    metadata,
    _job(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    _required("step", Integer),
    _required("iteration", BigInteger),
    _required("values", Json),
)

searches = Table(
    "searches",
    metadata,
    _job(),
    Column("step", Integer, primary_key=True, autoincrement=False),
    _required("log", Json),
)

mailboxes = Table(
    "mailboxes",
    metadata,
    _job(),
    Column("ticket", Text),
    Column("task", Text),
    Column("answer", Text),
)

shared_files = Table(
    "shared_files",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("blob", Json),
    _required("size", BigInteger),
    _required("created_at", Double),
)

previews = Table("exhibits", metadata, _job(), _required("content", Json))  # its released name

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    _required("host", Text),
    _required("hardware", Json),
    _required("gpus", Integer),
    Column("trouble", Text),
    _required("cache_bytes", BigInteger, server_default="0"),
    _required("seen_at", Double),
    _required("alive_until", Double),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    _required("project", Text),
    _required("url", Text),
    _required("body", Text),
    _required("attempts", Integer),
    _required("due", Double),
    Index("outbox_by_due", "due"),
)

# Blobs that no record points to, and when each may be deleted.
blob_gc = Table(
    "litter",  # its released name
    metadata,
    Column("key", Text, primary_key=True),
    _required("due", Double),
    Column("asset_id", Text),
)
