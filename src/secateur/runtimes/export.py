"""Writing a model. No file takes its name until it has been loaded again and compared."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from secateur.formats.checkpoints import open_safetensors
from secateur.formats.masked import INEXACT, original_layout, read_masked
from secateur.formats.storage import METADATA_KEY, read_model, write_model
from secateur.model.comparison import difference, outputs
from secateur.model.module import Model
from secateur.runtimes import onnx_export as runtimes
from secateur.spec.errors import ExportError, InvalidRequestError, SecateurError
from secateur.spec.quantization import INT8_FILE

BATCHES = (1, 3)
"""Files are checked at these sizes. Exporting sees a batch of two, and treats one as special."""

MAX_ONNX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


@dataclass(frozen=True)
class Delivery:
    files: dict[str, Path]
    notes: tuple[str, ...]
    """Why a file is missing."""


def save(model: Model, path: Path) -> Path:
    """Write the format that the suffix names."""
    if path.suffix.lower() not in _FORMATS:
        raise InvalidRequestError(
            f"path: {path.name!r} names no format; end it in .safetensors (Secateur's own), .pt2, "
            ".onnx, or .pt (weights for the original class)"
        )
    return _Exporter(model).write(path)


Model.writer = save


def onnx_bytes(model: Model, *, checked: bool = True) -> bytes:
    """The ONNX file, in memory. Unchecked, it takes a fraction of the time."""
    if not checked:
        with suppress(Exception):  # no rule: the checked way knows what to do
            return runtimes.translate_onnx(model).SerializeToString()
    with TemporaryDirectory() as folder:
        return save(model, Path(folder, "model.onnx")).read_bytes()


def deliver(model: Model, folder: Path) -> Delivery:
    """Write every format. Those that cannot express this model are left out, with a note."""
    exporter = _Exporter(model)
    files = {name: exporter.write(folder / name) for name in ("model.safetensors", "model.pt2")}
    if model.int8:
        files[INT8_FILE] = exporter.write(folder / INT8_FILE)
    notes = []
    for name in ("model.onnx", "masked.pt"):
        try:
            files[name] = exporter.write(folder / name)
        except ExportError as error:
            notes.append(f"{error}.")
    return Delivery(files, tuple(notes))


class _Exporter:
    """Holds what the formats share: the exported program and the outputs to expect."""

    def __init__(self, model: Model) -> None:
        ready = not any(module.training for module in model.modules()) and all(
            tensor.is_cpu and tensor.is_contiguous() for tensor in model.tensors().values()
        )
        self.model = model if ready else _for_inference(model)

    @cached_property
    def program(self) -> ExportedProgram:
        return runtimes.export_program(self.model)

    @cached_property
    def expected(self) -> list[tuple[Tensor, list[Tensor]]]:
        return [(x, outputs(self.model, x)) for x in map(self.model.example, BATCHES)]

    def write(self, path: Path) -> Path:
        with _atomic(path) as draft:
            try:
                int8 = path.name.lower().endswith(".int8.onnx")
                (_Exporter.int8 if int8 else _FORMATS[path.suffix.lower()])(self, draft)
            except OSError:
                raise
            except Exception as error:  # exporters and runtimes raise every kind of error
                raise ExportError(f"{path.name} was not written: {_reason(error)}") from error
        return path

    def check(self, reloaded: Callable[[Tensor], Any], failure: str = "") -> None:
        """Compare what computes from the file alone with the model."""
        for inputs, expected in self.expected:
            if problem := difference(expected, outputs(reloaded, inputs)):
                raise ExportError(failure or f"at a batch of {len(inputs)}, {problem}")

    def safetensors(self, path: Path) -> None:
        write_model(self.model, path)
        with open_safetensors(path) as (tensors, metadata):
            self.check(read_model(tensors, metadata[METADATA_KEY]))

    def pt2(self, path: Path) -> None:
        runtimes.write_program(self.program, self.model, path)
        self.check(runtimes.load_program(path))

    def onnx(self, path: Path) -> None:
        if sum(tensor.nbytes for tensor in self.model.tensors().values()) > MAX_ONNX_BYTES:
            raise ExportError("one ONNX file holds at most 2 GB; use the .pt2")
        try:
            runtimes.write_onnx(runtimes.translate_onnx(self.model), self.model, path)
            self.check(runtimes.load_onnx(path))
        except Exception:  # no rule, or a case that a rule does not foresee
            runtimes.write_onnx(runtimes.export_onnx(self.program, self.model), self.model, path)
            self.check(runtimes.load_onnx(path))

    def int8(self, path: Path) -> None:
        """It computes other numbers than the model does, so its own scores are its check."""
        if self.model.int8 is None:
            raise ExportError("the model has no int8 form; end the job with a `quantize` step")
        path.write_bytes(self.model.int8)
        reloaded = runtimes.load_onnx(path)
        for inputs, expected in self.expected:
            if [t.shape for t in reloaded(inputs)] != [t.shape for t in expected]:
                raise ExportError(f"at a batch of {len(inputs)}, its outputs have other shapes")

    def masked(self, path: Path) -> None:
        state, constants = original_layout(self.model)
        torch.save(state, path)
        self.check(read_masked(path, constants, self.model), INEXACT)


_FORMATS = {
    ".safetensors": _Exporter.safetensors,
    ".pt2": _Exporter.pt2,
    ".onnx": _Exporter.onnx,
    ".pt": _Exporter.masked,
    ".pth": _Exporter.masked,
}


def _for_inference(model: Model) -> Model:
    copy = deepcopy(model).cpu().eval()
    for tensor in (*copy.parameters(), *copy.buffers()):
        tensor.data = tensor.data.contiguous()
    return copy


@contextmanager
def _atomic(path: Path) -> Iterator[Path]:
    """A draft beside `path` that replaces it if all goes well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            draft = Path(folder, f"model{path.suffix.lower()}")
            yield draft
            # safetensors makes its file private; a new file here shows what the umask asks for.
            Path(folder, "mode").touch()
            shutil.copymode(Path(folder, "mode"), draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise ExportError(f"{path} was not written: {error.strerror or error}") from error


def _reason(error: BaseException) -> str:
    """The first line of the innermost error, which is the one that names the operator."""
    while error.__cause__ and not isinstance(error, SecateurError):
        error = error.__cause__
    text = str(error).strip()
    return text if isinstance(error, SecateurError) else text.partition("\n")[0][:300].rstrip(".")
