"""Connections to SQLite or PostgreSQL, and the database's own clock."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, overload

import pydantic_core
from sqlalchemy import URL, Connection, Double, Engine, create_engine, event, exc, make_url
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from secateur.store.errors import SettingsError, StorageFullError, UnavailableError

log = logging.getLogger(__name__)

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


class Database:
    def __init__(self, url: str) -> None:
        address = _address(url)
        self.is_sqlite = address.get_backend_name() == "sqlite"
        self.engine = _sqlite(address) if self.is_sqlite else _postgresql(address)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """An autocommit connection, which takes no locks."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except _FAULTS as error:
            raise _explained(error) from error

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction, committed unless the block raises."""
        with self.read() as connection, connection.begin():
            # A deferred SQLite transaction that reads and then writes fails instead of waiting.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
            yield connection

    def check(self) -> None:
        with self.read() as connection:
            connection.exec_driver_sql("SELECT 1")


def _explained(error: Exception) -> Exception:
    cause = getattr(error, "orig", error)
    log.warning("database: %s", cause)
    full = getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL"
    if full or getattr(cause, "sqlstate", None) == "53100":
        return StorageFullError("the database's disk is full; free some space there")
    return UnavailableError("the database is not answering; try again shortly")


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
