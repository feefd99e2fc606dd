"""The SQLite files of a home."""

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import quote, unquote

from secateur.store.errors import SettingsError

log = logging.getLogger(__name__)


def sqlite_url(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def adopt_stray(database: Path) -> None:
    """Copy in a database that lies where its path leads when read as a URL.

    Release 0.1.0 put it there, outside the home, if the home's path holds `?` or `%20`.
    """
    home, stray = database.parent, Path(unquote(str(database).partition("?")[0]))
    # A new home has no claim on that file, which may be the database of a home by that name.
    used = any((home / part).exists() for part in ("blobs", "spool", "work"))
    if database.exists() or not (used and stray.is_file()):
        return
    with NamedTemporaryFile(dir=home) as draft:
        try:
            with (
                closing(sqlite3.connect(stray)) as old,
                closing(sqlite3.connect(draft.name)) as new,
            ):
                old.backup(new)
        except sqlite3.Error as error:
            raise SettingsError(
                f"this home's database is at {stray}, and cannot be copied ({error}); "
                f"move it to {database}"
            ) from None
        with suppress(FileExistsError):  # another process was quicker
            database.hardlink_to(draft.name)
    for suffix in ("", "-wal", "-shm"):
        with suppress(OSError):
            Path(f"{stray}{suffix}").chmod(0o600)
    log.warning("copied the database into the home; %s is no longer used by it", stray)
