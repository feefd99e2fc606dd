"""Bringing a database to the present schema."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from secateur.store.database import Database
from secateur.store.errors import SettingsError

_LOCK = 0x5ECA7E04


def upgrade(database: Database) -> None:
    """Migrate in one transaction, under a lock, so that many processes may start at once."""

    def migrate(connection: Connection) -> None:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5min'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise SettingsError(
                f"the database was written by a newer Secateur ({error}); upgrade this install"
            ) from error

    database.free(migrate)  # a service has to start before anything can be deleted through it
