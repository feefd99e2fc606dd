"""Parsing an ONNX file, with the weights that it keeps in other files of its folder or zip."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from secateur.formats.archives import DAMAGED, TorchZip, open_archive
from secateur.model.limits import MAX_DIMENSIONS, MAX_NODES, MAX_TENSORS, check_limit
from secateur.spec.errors import InvalidModelError

MAX_FILE_BYTES = 2**31 - 2**26
"""With its external data. Protobuf allows 2 GiB, and the file is run and delivered in one piece."""

Fetch = Callable[[str], memoryview | None]
"""The content of a file, by its path relative to the model's. None where there is no such file."""


def onnx_members(names: Iterable[str]) -> list[str]:
    """The ONNX files among a folder's or a zip's, without macOS's shadows of them."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(".onnx") and not posixpath.basename(name).startswith("._")
    )


def read_proto(path: Path) -> onnx.ModelProto:
    """The model in a file, folder or zip. None of its tensors refers to another file any more."""
    if path.is_dir():
        path /= _only(onnx_members(child.name for child in path.iterdir()))
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        with open_archive(path) as archive:
            name = _only(onnx_members(archive.names))
            fetch = partial(_from_archive, archive, posixpath.dirname(name))
            return _parse(archive.storage(name).numpy().tobytes(), fetch)
    check_limit("bytes", path.stat().st_size, MAX_FILE_BYTES)
    return _parse(path.read_bytes(), partial(_from_folder, path.parent))


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for body in (model.graph, *model.functions):
        yield from body.node


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """The initializers, and the tensors in attributes. Subgraphs are refused, so never entered."""
    yield from model.graph.initializer
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    for attribute in attributes + [a for f in model.functions for a in f.attribute_proto]:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _only(names: list[str]) -> str:
    if len(names) != 1:
        raise InvalidModelError(
            f"it holds {len(names)} ONNX files ({', '.join(names):.200}); send one, with the file "
            "of its weights if it has one"
        )
    return names[0]


def _parse(content: bytes, fetch: Fetch) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise InvalidModelError(DAMAGED) from error
    if not model.graph.node or not model.opset_import:
        raise InvalidModelError(DAMAGED)
    check_limit("nodes in its graph", sum(1 for _ in all_nodes(model)), MAX_NODES)
    tensors = list(all_tensors(model))
    check_limit("tensors", len(tensors), MAX_TENSORS)

    files: dict[str, memoryview] = {}
    total = len(content)
    for tensor in tensors:
        check_limit("dimensions in a tensor", len(tensor.dims), MAX_DIMENSIONS)
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        entry = {field.key: field.value for field in tensor.external_data}
        location = entry.get("location", "")
        if location not in files:
            files[location] = _external(location, fetch)
        start = int(entry.get("offset") or 0)
        length = int(entry.get("length") or len(files[location]) - start)
        if not 0 <= start <= start + length <= len(files[location]):
            raise InvalidModelError(f"its weights' file {location!r:.120} is wrong: {DAMAGED}")
        check_limit("bytes", total := total + length, MAX_FILE_BYTES)
        tensor.raw_data = bytes(files[location][start : start + length])
        tensor.data_location = TensorProto.DEFAULT
        tensor.ClearField("external_data")
    return model


def _external(location: str, fetch: Fetch) -> memoryview:
    relative = posixpath.normpath(location.replace("\\", "/"))
    if posixpath.isabs(relative) or relative.split("/")[0] == "..":
        raise InvalidModelError(
            f"it keeps weights at {location!r:.120}, outside its own folder; save it again with "
            "onnx.save(onnx.load(path), new_path)"
        )
    if (content := fetch(relative)) is None:
        raise InvalidModelError(
            f"its weights are in {location!r:.120}, which is not beside it as a plain file; put "
            "both files in one folder, and to upload them, zip that"
        )
    return content


def _from_folder(folder: Path, location: str) -> memoryview | None:
    path = (folder / location).resolve()
    if not (path.is_relative_to(folder.resolve()) and path.is_file()):  # a link may lead out
        return None
    check_limit("bytes", path.stat().st_size, MAX_FILE_BYTES)
    return memoryview(path.read_bytes())


def _from_archive(archive: TorchZip, folder: str, location: str) -> memoryview | None:
    # `TorchZip` drops the first folder of every name, also where the model itself lies in none.
    for name in (posixpath.join(folder, location), location.partition("/")[2]):
        if name in archive.names:
            return archive.storage(name).numpy().data
    return None
