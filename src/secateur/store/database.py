"""Connections to SQLite or PostgreSQL, and the database's own clock."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, overload

import pydantic_core
from sqlalchemy import URL, Connection, Double, Engine, Table, create_engine, event, exc, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from secateur.store import space
from secateur.store.errors import SettingsError, StorageFullError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_OLDEST_SQLITE = (3, 35)  # for RETURNING
_FAULTS = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)


class now(FunctionElement[float]):
    """Seconds since the epoch by the database's clock, the one clock that all machines share."""

    type = Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def upsert(db: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


class Database:
    def __init__(self, url: str) -> None:
        address = _address(url)
        self.is_sqlite = address.get_backend_name() == "sqlite"
        self.engine = _sqlite(address) if self.is_sqlite else _postgresql(address)
        self.reserve = (
            space.Reserve(Path(f"{address.database}-reserve")) if self.is_sqlite else None
        )

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """An autocommit connection, which takes no locks."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except _FAULTS as error:
            raise self._explained(error) from error

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction, committed unless the block raises."""
        try:
            with self.read() as connection, connection.begin():
                # A deferred SQLite transaction that reads and then writes fails instead of waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
                yield connection
        except StorageFullError:
            # So that leases and heartbeats go on. The other half is for `free`.
            self._make_room(keep=0.5)
            raise

    def free(self, change: Callable[[Connection], T]) -> T:
        """Run a transaction on the way to freeing space, which a full disk must not stop."""
        while True:
            try:
                with self.write() as connection:
                    return change(connection)
            except StorageFullError:
                if not self._make_room(keep=0):
                    raise

    def check(self) -> None:
        with self.read() as connection:
            connection.exec_driver_sql("SELECT 1")

    def _make_room(self, keep: float) -> bool:
        if self.reserve is None:
            return False
        released = self.reserve.release(keep=keep)
        # After this, SQLite writes its log from the start again, in blocks that it already has.
        with suppress(*_FAULTS), self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(RESTART)")
        return released

    def _explained(self, error: Exception) -> Exception:
        cause = getattr(error, "orig", error)
        log.warning("database: %s", cause)
        code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None) or ""
        # SQLite reports a quota, or no room for a new file, as a mere fault of the disk.
        vague = code.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN"))
        if code in ("SQLITE_FULL", "53100") or (
            vague and self.reserve and space.is_full(self.reserve.path.parent)
        ):
            return StorageFullError(
                "the database's disk is full; delete models, datasets or jobs, or free space there"
            )
        return UnavailableError("the database is not answering; try again shortly")


def check_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise SettingsError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the service needs 3.35 or "
            "later; use a newer Python, or set SECATEUR_DATABASE_URL and SECATEUR_BROKER_URL"
        )


def _address(url: str) -> URL:
    try:
        address = make_url(url)
    except (exc.ArgumentError, ValueError):
        address = URL.create("unknown")
    if address.get_backend_name() in ("postgres", "postgresql"):
        return address.set(drivername="postgresql+psycopg")
    if address.get_backend_name() == "sqlite" and address.database not in (None, "", ":memory:"):
        return address
    raise SettingsError(
        "SECATEUR_DATABASE_URL: write postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
    )


def _engine(address: URL, **options: Any) -> Engine:
    """An engine in autocommit, so that a read is one round trip. `write` issues its own BEGIN."""
    return create_engine(
        address,
        isolation_level="AUTOCOMMIT",
        json_serializer=lambda value: pydantic_core.to_json(value, inf_nan_mode="null").decode(),
        json_deserializer=pydantic_core.from_json,
        pool_size=10,
        pool_timeout=10,
        **options,
    )


def _sqlite(address: URL) -> Engine:
    check_sqlite()
    Path(str(address.database)).parent.mkdir(parents=True, exist_ok=True)
    engine = _engine(address, max_overflow=-1, connect_args={"timeout": 15})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _postgresql(address: URL) -> Engine:
    timeouts = {
        "connect_timeout": "3",
        "tcp_user_timeout": "10000",
        "keepalives_idle": "5",
        "keepalives_interval": "2",
        # A frozen process must not hold a job's row against the sweeper.
        "options": "-c idle_in_transaction_session_timeout=10s -c statement_timeout=30s",
    }
    return _engine(address.set(query={**timeouts, **address.query}), pool_pre_ping=True)
