"""A disk cache of per-image results, such as decoded pixels, so that memory stays flat."""

import hashlib
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import PIL

from secateur.data.tree import Tree

FORMAT = 2
"""The cache's version. Raise it whenever the bytes computed for a row change."""


class RowCache:
    """A sparse file with a row of `width` bytes for each file of a tree, filled on demand.

    Each row ends in its checksum, which a hole or a torn write fails. So processes share the file
    with no lock, and one that is killed spoils nothing.
    """

    def __init__(self, tree: Tree, purpose: str, width: int) -> None:
        self._width = width
        self._file = _open_shared(tree, purpose) or tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def get(self, row: int, compute: Callable[[], bytes]) -> bytes:
        stride = self._width + 4
        stored = os.pread(self._file.fileno(), stride, row * stride)
        data = stored[: self._width]
        if stored[self._width :] != _checksum(data):
            data = compute()
            with suppress(OSError):  # A full disk only costs time.
                os.pwrite(self._file.fileno(), data + _checksum(data), row * stride)
        return data


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _open_shared(tree: Tree, purpose: str) -> IO[bytes] | None:
    if tree.settings.cache_dir is None:
        return None
    key = f"{FORMAT} {PIL.__version__} {tree.fingerprint} {purpose}"
    path = tree.settings.cache_dir / "decoded" / f"{hashlib.sha256(key.encode()).hexdigest()}.rows"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        file = path.open("r+b", buffering=0)
    except OSError:
        return None
    with suppress(FileNotFoundError):  # Another process is evicting too.
        _evict(path.parent, tree.settings.cache_bytes)
    return file


def _evict(folder: Path, limit: int) -> None:
    """Drop the files used longest ago. A process that has one open keeps it until it ends."""
    files = [(path.stat(), path) for path in folder.glob("*.rows")]
    used = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        used += status.st_blocks * 512
        if used > limit:
            path.unlink()
