"""Finds the tensors in what `torch.save` or safetensors wrote, reading none of their values yet."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO
from math import prod
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from secateur.formats.archives import (
    DAMAGED,
    StoredTensor,
    TorchZip,
    as_bytes,
    is_count,
    open_archive,
)
from secateur.model.limits import (
    MAX_DESCRIPTION_BYTES,
    MAX_DIMENSIONS,
    MAX_NAME_LENGTH,
    MAX_NESTING,
    MAX_TENSORS,
    check_limit,
)
from secateur.pickles import MAX_PICKLE_STEPS, PERSISTENT, Instance, Name, read_pickle
from secateur.spec.errors import InvalidModelError

Checkpoint = dict[str, dict[str, StoredTensor]]
"""Each dict of tensors, or module, by its dotted place in the file: "" or "state_dict", say."""

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt32Storage": torch.int32,
}
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


@contextmanager
def open_safetensors(path: Path) -> Iterator[tuple[dict[str, StoredTensor], dict[str, str]]]:
    """A safetensors file's tensors, and its metadata."""
    with path.open("rb") as raw:
        header = int.from_bytes(raw.read(8), "little")
    check_limit("bytes in its header", header, MAX_DESCRIPTION_BYTES)

    def fetch(key: str) -> Tensor:
        return file.get_tensor(key).reshape(-1).view(torch.uint8)

    def locate(key: str) -> StoredTensor:
        entry = file.get_slice(key)
        if (dtype := _SAFETENSORS_TYPES.get(entry.get_dtype())) is None:
            raise InvalidModelError(
                f"{key!r:.80} is of type {entry.get_dtype()}; send weights that are not quantised"
            )
        shape = tuple(entry.get_shape())
        stride = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape[:MAX_DIMENSIONS])))
        return StoredTensor(key, dtype, shape, partial(fetch, key), stride)

    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            check_limit("tensors", len(keys), MAX_TENSORS)
            longest = max(map(len, keys), default=0)
            check_limit("characters in a tensor's name", longest, MAX_NAME_LENGTH)
            yield {key: locate(key) for key in keys}, file.metadata() or {}
    except SafetensorError as error:
        raise InvalidModelError(DAMAGED) from error


@contextmanager
def open_zip_checkpoint(path: Path) -> Iterator[Checkpoint]:
    with open_archive(path) as archive:
        yield read_zip_checkpoint(archive)


def read_zip_checkpoint(archive: TorchZip) -> Checkpoint:
    if "byteorder" in archive.names and archive.description("byteorder") != b"little":
        raise InvalidModelError("it was saved on a big-endian machine; save it as safetensors")
    root, _ = _unpickle(BytesIO(archive.description("data.pkl")))
    return _Search(lambda key: archive.storage(f"data/{key}")).run(root)


@contextmanager
def open_old_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Open torch's legacy format: five pickles, then each storage's length and values."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        *_header, (root, references), (keys, _) = (
            _unpickle(cast(IO[bytes], data)) for _ in range(5)
        )
        spans = _locate_storages(data, keys, references)

        @cache
        def fetch(key: str) -> Tensor:
            return as_bytes(data[spans.get(key, slice(0))])

        yield _Search(fetch).run(root)


def _unpickle(stream: IO[bytes]) -> tuple[Any, list[Any]]:
    try:
        return read_pickle(stream)
    except UnpicklingError as error:
        raise InvalidModelError(f"{error}; copy it again, or save it as safetensors") from error


def _locate_storages(data: mmap.mmap, keys: Any, references: list[Any]) -> dict[str, slice]:
    dtypes = dict(filter(None, map(_storage, references)))
    spans, start = {}, data.tell()
    for key in keys if isinstance(keys, list) else [None]:
        if not isinstance(key, str) or key not in dtypes:
            raise InvalidModelError(DAMAGED)
        length = int.from_bytes(data[start : start + 8], "little") * dtypes[key].itemsize
        spans[key] = slice(start + 8, start + 8 + length)
        if (start := spans[key].stop) > len(data):
            raise InvalidModelError(DAMAGED)
    return spans


def _storage(reference: Any) -> tuple[str, torch.dtype] | None:
    """The storage key and dtype in a pickle's persistent id. Its device is ignored."""
    match reference:
        case ("storage", Name(kind), str(key), *_):
            return key, _STORAGES.get(kind.rpartition(".")[2], torch.uint8)
    return None


class _Search:
    """Collects the tensors in unpickled data, which may have shared parts and cycles."""

    def __init__(self, fetch: Callable[[str], Tensor]) -> None:
        self.fetch = fetch
        self.found: Checkpoint = {}
        self.seen: set[int] = set()
        self.count = 0

    def run(self, root: Any) -> Checkpoint:
        self.visit(root, "", 0)
        return self.found

    def visit(self, value: Any, place: str, depth: int) -> None:
        # Weights are never this deep, and what lies beside them is ignored, however deep it goes.
        if id(value) in self.seen or depth > MAX_NESTING or len(place) > MAX_NAME_LENGTH:
            return
        if not isinstance(value, Instance | dict | list | tuple):
            return
        self.seen.add(id(value))
        entries = _entries(value)
        self.spend(len(entries))
        if "_modules" in entries and "_parameters" in entries:
            self.flatten(entries, place, "", 0)
            return
        for key, child in entries.items():
            if tensor := self.tensor(child):
                self.add(place, key, tensor)
            else:
                self.visit(child, f"{place}.{key}" if place else key, depth + 1)

    def flatten(self, module: dict[str, Any], place: str, prefix: str, depth: int) -> None:
        """Collect what a pickled module's `state_dict` would have given."""
        check_limit("levels of nested modules", depth, MAX_NESTING)
        transient = _entries(module.get("_non_persistent_buffers_set")).values()
        skipped = {name for name in transient if isinstance(name, str)}
        own = _entries(module.get("_parameters")) | _entries(module.get("_buffers"))
        children = _entries(module.get("_modules"))
        # Modules may be shared, so they are counted each time that they are met.
        self.spend(len(module) + len(transient) + len(own) + len(children))
        for key, value in own.items():
            if key not in skipped and (tensor := self.tensor(value)):
                self.add(place, prefix + key, tensor)
        for key, child in children.items():
            self.flatten(_entries(child), place, f"{prefix}{key}.", depth + 1)

    def add(self, place: str, key: str, tensor: StoredTensor) -> None:
        check_limit("characters in a tensor's name", len(key), MAX_NAME_LENGTH)
        self.found.setdefault(place, {})[key] = tensor

    def spend(self, count: int) -> None:
        self.count += count
        check_limit("entries in its containers", self.count, MAX_PICKLE_STEPS)

    def tensor(self, value: Any) -> StoredTensor | None:
        match value:
            case Instance(Name(kind), (inner, *_)) if kind in _PARAMETERS:
                value = inner
        match value:  # a tensor with attributes, or of a subclass
            case Instance(Name("torch._tensor._rebuild_from_type_v2"), (maker, _, arguments, _)):
                value = Instance(maker, arguments)
        match value:
            case Instance(
                Name(kind), (Instance(maker, reference), offset, tuple(shape), tuple(stride), *_)
            ) if kind in _TENSORS and maker is PERSISTENT and (storage := _storage(reference)):
                key, dtype = storage
                match reference[5:]:  # before torch 1.0 a storage could be a part of another
                    case ((_, start, _),) if is_count(start) and is_count(offset):
                        offset += start
                return StoredTensor(key, dtype, shape, partial(self.fetch, key), stride, offset)
        return None


def _entries(value: Any) -> dict[str, Any]:
    """What a container or an object holds, by key, index or attribute."""
    pairs: Any
    match value:
        case dict():
            pairs = value.items()
        case list() | tuple():
            pairs = enumerate(value)
        case Instance(Name("collections.OrderedDict"), (list(items),)):  # from Python 2
            pairs = (item for item in items if isinstance(item, list | tuple) and len(item) == 2)
        case Instance(Name("builtins.set" | "__builtin__.set"), (list(items),)):
            pairs = enumerate(items)
        case Instance() if value.items or value.elements:
            pairs = value.items.items() or enumerate(value.elements)
        case Instance(state=dict(state)) | Instance(state=(dict(state), *_)):
            pairs = state.items()
        case Instance(arguments=tuple(arguments)):
            pairs = enumerate(arguments)
        case _:
            pairs = ()
    return {
        str(key): child
        for key, child in pairs
        if is_count(key) or (isinstance(key, str) and len(key) <= MAX_NAME_LENGTH)
    }
