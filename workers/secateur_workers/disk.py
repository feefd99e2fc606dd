"""A worker's own disk: scratch space, and a bounded cache of what it fetched from S3."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from secateur.store.blob_gc import Blob
from secateur.store.blobs import Blobs, storage_errors
from secateur.store.errors import UnavailableError


class Workspace:
    """A folder of one worker's own, which it holds locked."""

    def __init__(self, root: Path, worker: str) -> None:
        self.folder = root / worker
        self._held = ExitStack()

    def ensure(self) -> None:
        """Make the folder, if it is not there. Those that killed workers left are removed first."""
        if self.folder.is_dir():
            return
        self._held.close()
        (root := self.folder.parent).mkdir(parents=True, exist_ok=True)
        with _locked(root):
            for other in root.iterdir():
                with suppress(OSError), _locked(other, fcntl.LOCK_NB):
                    shutil.rmtree(other)
            self.folder.mkdir()
            self._held.enter_context(_locked(self.folder))

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._held.close()


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


class InputCache:
    """An LRU cache of blobs, keyed by checksum.

    A job gets a hard link, so an eviction never takes a file from under it, and nothing is locked.
    """

    def __init__(self, blobs: Blobs, folder: Path, capacity: int, engine_folder: Path) -> None:
        self._blobs, self._folder, self._capacity = blobs, folder, capacity
        self.engine_folder = engine_folder
        """Where jobs keep decoded images and downloads."""

    def clear(self) -> None:
        """Drop the copies of inputs and the decoded images, which may be of deleted datasets."""
        for path in self._copies():
            path.unlink(missing_ok=True)

    def expire(self, seconds: float) -> int:
        """Drop those of them that were not used for so long, and give the bytes that are left."""
        for path in self._copies():
            with suppress(OSError):
                if max(path.stat().st_atime, path.stat().st_mtime) < time.time() - seconds:
                    path.unlink()
        size = 0
        for path in (*self._folder.glob("*"), *self.engine_folder.rglob("*")):
            with suppress(OSError):
                size += path.stat().st_blocks * 512 * path.is_file()  # decoded images are sparse
        return size

    def _copies(self) -> list[Path]:
        return [*self._folder.glob("*"), *self.engine_folder.glob("decoded/*.rows")]

    def fetch(self, blob: Blob, target: Path, *, keep: bool = True) -> Path:
        with storage_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if local := self._blobs.path(blob["key"]):
                _link(local, target)
                return target
            cached = self._folder / blob["sha256"]
            try:
                target.hardlink_to(cached)
                os.utime(target, ns=(time.time_ns(), target.stat().st_mtime_ns))
            except OSError:
                self._download(blob, target)
                if keep and blob["size"] <= self._capacity:
                    self._add(target, cached)
        return target

    def _download(self, blob: Blob, target: Path) -> None:
        digest = hashlib.sha256()
        with target.open("wb") as file:
            for chunk in self._blobs.read(blob["key"], 0, blob["size"]):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != blob["sha256"]:
            raise UnavailableError(f"the file store's copy of {blob['key']} is damaged")

    def _add(self, source: Path, cached: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # another slot has added the same blob
            cached.hardlink_to(source)
            os.utime(cached)
        entries = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_atime_ns, status.st_size, path))
        held = 0
        for _, size, path in sorted(entries, reverse=True):
            held += size
            if held > self._capacity:
                path.unlink(missing_ok=True)


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system
        target.symlink_to(source)
