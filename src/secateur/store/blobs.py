"""Where files are kept: a folder, or an S3 bucket. A blob is written once, whole or not at all."""

import logging
import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from secateur.store import space
from secateur.store.errors import NotFoundError, SettingsError, StorageFullError, UnavailableError

log = logging.getLogger(__name__)

CHUNK = 2**20
FULL = "the server's disk is full; delete models or datasets that are no longer needed"


class Blobs(Protocol):
    def put(self, key: str, source: Path) -> None:
        """Store the file, which must not change afterwards. It is left in its place."""

    def read(self, key: str, start: int, stop: int) -> Generator[bytes]:
        """Stream a range of bytes."""

    def path(self, key: str) -> Path | None:
        """The blob's path if it is on this machine's disk, or else None."""

    def delete(self, key: str) -> None:
        """Remove the blob, if it exists."""

    def check(self) -> None:
        """Raise `UnavailableError` unless the store answers."""


def open_blobs(url: str) -> Blobs:
    parts = urlsplit(url)
    if parts.scheme == "s3":
        return Bucket(url)
    if parts.scheme in ("file", ""):
        return BlobFolder(Path(unquote(parts.path) if parts.scheme else url).resolve())
    raise SettingsError("SECATEUR_STORAGE_URL: write s3://BUCKET/PREFIX or file:///FOLDER")


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn the faults of a disk or a bucket into the service's own errors."""
    try:
        yield
    except (OSError, BaseError) as error:
        log.warning("storage: %s", str(error).partition("\n")[0])
        if space.ran_out(error):
            raise StorageFullError(FULL) from error
        raise UnavailableError("the file store is not answering; try again shortly") from error


def _missing(key: str) -> NotFoundError:
    return NotFoundError(f"{key} is no longer in the file store; upload or make it again")


class BlobFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def put(self, key: str, source: Path) -> None:
        partial = self._partial(key)
        with storage_errors():
            try:
                try:
                    partial.hardlink_to(source)
                except OSError:  # another file system, or one without links
                    shutil.copyfile(source, partial)
                _sync(partial)
                partial.replace(self.root / key)
                _sync(self.root)
            finally:
                partial.unlink(missing_ok=True)

    def read(self, key: str, start: int, stop: int) -> Generator[bytes]:
        with storage_errors(), self.path(key).open("rb") as file:
            file.seek(start)
            for offset in range(start, stop, CHUNK):
                yield file.read(min(CHUNK, stop - offset))

    def path(self, key: str) -> Path:
        if not (self.root / key).exists():
            self.check()
            raise _missing(key)
        return self.root / key

    def delete(self, key: str) -> None:
        self.check()
        with storage_errors():
            (self.root / key).unlink(missing_ok=True)
            self._partial(key).unlink(missing_ok=True)

    def check(self) -> None:
        if not (self.root.is_dir() and os.access(self.root, os.W_OK)):
            raise UnavailableError("the file store's folder cannot be written; try again shortly")

    def _partial(self, key: str) -> Path:
        return self.root / f"{key}.partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Bucket:
    """S3, with its endpoint, region and credentials from the usual `AWS_*` variables."""

    def __init__(self, url: str) -> None:
        try:
            self.store = S3Store.from_url(
                url,
                client_options={
                    # Plain HTTP is used only where the operator's endpoint says http://.
                    "allow_http": True,
                    "connect_timeout": "3s",
                    "read_timeout": "30s",
                    # A whole download is one request, and goes at its reader's pace.
                    "timeout": "1day",
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=5)},
            )
        except (BaseError, ValueError) as error:
            raise SettingsError(f"SECATEUR_STORAGE_URL: {error}".partition("\n")[0]) from None

    def put(self, key: str, source: Path) -> None:
        with storage_errors():
            # S3 takes 10,000 parts at most; only those in flight are held in memory.
            part = max(8 * CHUNK, source.stat().st_size // 9000)
            self.store.put(key, source, chunk_size=part, max_concurrency=2)

    def read(self, key: str, start: int, stop: int) -> Generator[bytes]:
        if start == stop:
            return
        with storage_errors():
            try:
                response = self.store.get(key, options={"range": (start, stop)})
            except FileNotFoundError:
                raise _missing(key) from None
            for chunk in response.stream(min_chunk_size=CHUNK):
                yield bytes(chunk)

    def path(self, key: str) -> None:
        return None

    def delete(self, key: str) -> None:
        with storage_errors(), suppress(FileNotFoundError):
            self.store.delete(key)

    def check(self) -> None:
        # A listing fails on a missing bucket, where a HEAD would only say "no such key".
        with storage_errors():
            self.store.list_with_delimiter("readyz")
