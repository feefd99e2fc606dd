"""What a search need not compute twice: statistics, outputs and models."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from secateur.formats.fingerprint import fingerprint
from secateur.model.module import Model
from secateur.spec.executors import SharedFiles

Value = TypeVar("Value")


class Cache:
    """Values by the inputs that they were computed from. This one keeps nothing.

    A key is made of models and plain values. It leaves out the data and the seed, which are the
    same throughout a job. A value must be the same whether it is kept or computed again.
    """

    def get(self, key: tuple[object, ...], compute: Callable[[], Value]) -> Value:
        if (value := self.find(key)) is None:
            self.put(key, value := compute())
        return value

    def find(self, key: tuple[object, ...]) -> Any:
        """None where it was never kept, or has been dropped."""

    def put(self, key: tuple[object, ...], value: object) -> None:
        """Keep a value, in place of any earlier one."""

    def memo(self, key: tuple[object, ...]) -> dict[Any, Any]:
        """A table in memory for the caller to fill, and to keep small."""
        return {}


class DiskCache(Cache):
    """Keeps values in a temporary folder, and drops the least recently used beyond `most_bytes`.

    Values are mapped back into memory, so they take none while nobody holds them. With `shared`,
    the other processes of a search get each value too, and are asked for those that are missing.
    """

    def __init__(self, most_bytes: int, shared: SharedFiles | None = None) -> None:
        self._shared = shared
        self._folder = TemporaryDirectory(prefix="secateur-")
        self._most_bytes = most_bytes
        self._sizes: dict[Path, int] = {}  # the most recently used comes last
        self._memos: dict[Path, dict[Any, Any]] = {}

    def memo(self, key: tuple[object, ...]) -> dict[Any, Any]:
        return self._memos.setdefault(self._path(key), {})

    def find(self, key: tuple[object, ...]) -> Any:
        if (path := self._path(key)) not in self._sizes and not (
            self._shared and self._shared.fetch(path.name, path)
        ):
            return None
        value = torch.load(path, mmap=True, weights_only=False)  # our own file, and no upload
        self._count_as_used(path)
        return value

    def put(self, key: tuple[object, ...], value: object) -> None:
        self._drop(path := self._path(key))
        try:
            torch.save(value, path)
        except (OSError, RuntimeError):  # a full disk costs only the time to compute it again
            path.unlink(missing_ok=True)
            return
        if self._shared:
            self._shared.share(path.name, path)
        self._count_as_used(path)

    def close(self) -> None:
        """Values that are in use stay valid."""
        self._sizes.clear()
        self._folder.cleanup()

    def _count_as_used(self, path: Path) -> None:
        self._sizes[path] = self._sizes.pop(path, 0) or path.stat().st_size
        while sum(self._sizes.values()) > self._most_bytes:
            self._drop(next(iter(self._sizes)))

    def _drop(self, path: Path) -> None:
        with suppress(KeyError):
            del self._sizes[path]
            path.unlink()

    def _path(self, key: tuple[object, ...]) -> Path:
        parts = [fingerprint(part) if isinstance(part, Model) else part for part in key]
        return Path(self._folder.name, hashlib.sha256(repr(parts).encode()).hexdigest())
