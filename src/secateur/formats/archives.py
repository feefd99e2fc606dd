"""Reading the zip archives that torch writes, and lazy references to the tensors in a file."""

import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secateur.model.limits import (
    MAX_DESCRIPTION_BYTES,
    MAX_DIMENSIONS,
    MAX_EXPANSION,
    MAX_TENSOR_BYTES,
    check_limit,
)
from secateur.spec.errors import InvalidModelError

DAMAGED = "it is cut short or damaged; copy or download the file again"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is not read yet. Two are equal if they are the same view of the same bytes."""

    storage: Hashable
    dtype: torch.dtype
    shape: tuple[int, ...]
    fetch: Callable[[], Tensor] = field(compare=False)
    """Gives the whole storage, as bytes."""
    stride: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.stride, self.offset)
        check_limit("dimensions in a tensor", len(self.shape), MAX_DIMENSIONS)
        if len(self.stride) != len(self.shape) or not all(map(is_count, numbers)):
            raise InvalidModelError(DAMAGED)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        check_limit("bytes of tensors", self.nbytes, MAX_TENSOR_BYTES)
        try:
            if not self.nbytes:
                return torch.empty(self.shape, dtype=self.dtype)
            view = self.fetch().view(self.dtype).as_strided(self.shape, self.stride, self.offset)
        except RuntimeError as error:  # the view reaches outside its storage
            raise InvalidModelError(DAMAGED) from error
        if self.dtype == torch.bool:  # any byte but 0 and 1 is undefined as a bool
            return view.view(torch.uint8) != 0
        return view.clone(memory_format=torch.contiguous_format)


class TorchZip:
    """The members of a zip, named without the one folder that torch puts them in."""

    def __init__(self, file: zipfile.ZipFile, size: int) -> None:
        self._file = file
        self._members = {i.filename.split("/", 1)[-1]: i for i in file.infolist() if not i.is_dir()}
        self._storages: dict[str, Tensor] = {}
        self._allowance = min(MAX_TENSOR_BYTES, MAX_DESCRIPTION_BYTES + MAX_EXPANSION * size)
        self._spent = 0

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def description(self, name: str) -> bytes:
        """Read a small member: a pickle, JSON or text."""
        return self._read(name, f"bytes in {name}", MAX_DESCRIPTION_BYTES)

    def storage(self, name: str) -> Tensor:
        """Read a member of raw tensor data, once, since many tensors may be views of it."""
        if name not in self._storages:
            self._spent += self._member(name).file_size
            check_limit("bytes of tensors, for a file of its size", self._spent, self._allowance)
            self._storages[name] = as_bytes(self._read(name, "bytes", MAX_TENSOR_BYTES))
        return self._storages[name]

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise InvalidModelError(f"it lacks its member {name[:80]!r}; save the model again")
        return self._members[name]

    def _read(self, name: str, what: str, limit: int) -> bytes:
        member = self._member(name)
        check_limit(what, member.file_size, limit)
        # zipfile bounds its output only for these two methods; others could be zip bombs.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidModelError(
                "it was packed again by another tool; send it as torch wrote it"
            )
        try:
            with self._file.open(member) as stream:
                return stream.read(member.file_size)
        except _ZIP_ERRORS as error:
            raise InvalidModelError(DAMAGED) from error


@contextmanager
def open_archive(path: Path) -> Iterator[TorchZip]:
    try:
        file = zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        raise InvalidModelError(DAMAGED) from error
    with file:
        yield TorchZip(file, path.stat().st_size)


def as_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62
