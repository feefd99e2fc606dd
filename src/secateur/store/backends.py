"""The database, the blobs and the broker of one deployment, opened together."""

import hashlib
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from secateur.store import blob_gc, space
from secateur.store.blob_gc import Blob
from secateur.store.blobs import BlobFolder, open_blobs, storage_errors
from secateur.store.broker import Broker
from secateur.store.database import Database
from secateur.store.errors import SettingsError, StoreError, UnavailableError
from secateur.store.homes import adopt_stray, sqlite_url
from secateur.store.migrations import upgrade
from secateur.store.settings import ServiceSettings

_STARTUP_SECONDS = 20


class Store:
    def __init__(self, settings: ServiceSettings) -> None:
        """Open everything and migrate the database, waiting a little for it to come up."""
        self.settings = settings
        home = settings.home
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not settings.database_url:
                adopt_stray(home / "secateur.db")
            self.database = Database(settings.database_url or sqlite_url(home / "secateur.db"))
            self.blobs = open_blobs(settings.storage_url or str(home / "blobs"))
        except OSError as error:
            raise SettingsError(
                f"cannot use {error.filename}: {error.strerror}; choose another folder"
            ) from None
        self.broker = Broker(settings.broker_url or sqlite_url(home / "broker.db"))
        self.read, self.write = self.database.read, self.database.write
        self.free = self.database.free
        self._migrate()

    def _migrate(self) -> None:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while True:
            try:
                return upgrade(self.database)
            except UnavailableError as error:
                if time.monotonic() > deadline:
                    cause = str(getattr(error.__cause__, "orig", error)).partition("\n")[0]
                    raise SettingsError(
                        f"cannot reach the database ({cause}); check SECATEUR_DATABASE_URL"
                    ) from None
                time.sleep(1)

    def put(self, prefix: str, source: Path, sha256: str | None = None) -> Blob:
        """Store a file. It is garbage-collected unless a transaction calls `blob_gc.keep`."""
        with storage_errors(), source.open("rb") as file:
            sha256 = sha256 or hashlib.file_digest(file, "sha256").hexdigest()
            size = source.stat().st_size
        blob = Blob(key=f"{prefix}.{secrets.token_hex(6)}", size=size, sha256=sha256)
        with self.write() as db:
            blob_gc.expect(db, blob["key"], self.settings.abandoned_seconds)
        try:
            self.blobs.put(blob["key"], source)
        except StoreError:
            self.give_up([blob])
            raise
        return blob

    def give_up(self, blobs: Iterable[Blob]) -> None:
        """Make those of `blobs` that no transaction kept due for collection now."""
        if keys := [blob["key"] for blob in blobs]:
            with suppress(StoreError), self.write() as db:
                blob_gc.give_up(db, keys)

    def collect(self) -> None:
        """Delete the unreferenced blobs that are due."""
        while True:
            with self.read() as db:
                keys = blob_gc.due(db, limit=100)
            if not keys:
                return
            for key in keys:
                self.blobs.delete(key)
            self.free(partial(blob_gc.forget, keys=keys))

    def is_full(self) -> bool:
        """Whether a disk of this machine that holds uploads, records or files is full."""
        folders = {self.settings.home}
        if self.database.reserve:
            folders.add(self.database.reserve.path.parent)
        if isinstance(self.blobs, BlobFolder):
            folders.add(self.blobs.root)
        return any(map(space.is_full, folders))

    def wake(self, queue: str) -> None:
        """Wake a worker, after the commit. If the message is lost, the sweeper sends another."""
        with suppress(UnavailableError):
            self.broker.wake(queue)
