"""Writing a model. No file takes its name until it has been loaded again and compared."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.export import ExportedProgram

from secateur.formats.checkpoints import open_safetensors
from secateur.formats.masked import INEXACT, original_layout, read_masked
from secateur.formats.storage import METADATA_KEY, read_model, write_model
from secateur.model.module import Model
from secateur.model.readout import as_returned
from secateur.runtimes.checks import Expectation, exporting, for_inference
from secateur.runtimes.onnx_export import with_fixed_batch
from secateur.runtimes.ort import deployed_file, in_float32, load_onnx, onnx_file, quantized_file
from secateur.runtimes.pytorch import export_program, load_program, write_program
from secateur.spec.errors import ExportError, InvalidRequestError
from secateur.spec.quantization import QUANTIZED_FILES, file_name
from secateur.spec.runtimes import Precision
from secateur.spec.text import TOKENIZER_FILE

_ALWAYS, _WHERE_POSSIBLE = ("model.safetensors", "model.pt2"), ("model.onnx", "masked.pt")
MODEL_FILES = {*_ALWAYS, *_WHERE_POSSIBLE, *QUANTIZED_FILES, TOKENIZER_FILE}


@dataclass(frozen=True)
class Delivery:
    files: dict[str, Path]
    notes: tuple[str, ...]
    """Why a file is missing."""


def save(model: Model, path: Path) -> Path:
    """Write the format that the suffix names."""
    if path.suffix.lower() not in (*_FORMATS, ".onnx"):
        raise InvalidRequestError(
            f"path: {path.name!r} names no format; end it in .safetensors (Secateur's own), .pt2, "
            ".onnx, or .pt (weights for the original class)"
        )
    return _Exporter(model).write(path)


Model.writer, Model._export_quantized = save, quantized_file


def deployed(model: Model) -> tuple[str, int] | None:
    """The name and bytes of the file to deploy. None where ONNX cannot express the model."""
    form = model.quantization
    try:
        file = deployed_file(model, checked=form is not None)
    except ExportError:
        return None
    return file_name(form.precision if form else None), len(file)


def deliver(model: Model, folder: Path) -> Delivery:
    """Write every format. Those that cannot express this model are left out, with a note."""
    exporter = _Exporter(model)
    files = {name: exporter.write(folder / name) for name in _ALWAYS}
    if form := model.quantization:
        path = exporter.write(folder / file_name(form.precision))
        files[path.name] = path
    if model.card.tokenizer is not None:
        with atomic(path := folder / TOKENIZER_FILE) as draft:
            draft.write_text(model.card.tokenizer, encoding="utf-8")
        files[path.name] = path
    notes = []
    for name in _WHERE_POSSIBLE:
        try:
            files[name] = exporter.write(folder / name)
        except ExportError as error:
            notes.append(f"{error}.")
    return Delivery(files, tuple(notes))


class _Exporter:
    """Holds what the formats share: the exported program and the outputs to expect."""

    def __init__(self, model: Model) -> None:
        self._given = as_returned(model)
        self.model = for_inference(in_float32(self._given))

    @cached_property
    def program(self) -> ExportedProgram:
        return export_program(self.model)

    @cached_property
    def expectation(self) -> Expectation:
        return Expectation(self.model)

    def write(self, path: Path) -> Path:
        precision = QUANTIZED_FILES.get("model" + "".join(path.suffixes[-2:]).lower())
        with atomic(path) as draft:
            if precision:
                with exporting(path.name):
                    self.quantized(draft, precision)
            elif draft.suffix == ".onnx":
                file = onnx_file(self._given, name=path.name, program=lambda: self.program)
                draft.write_bytes(with_fixed_batch(file, self.model.card))
            else:
                with exporting(path.name):
                    _FORMATS[draft.suffix](self, draft)
        return path

    def safetensors(self, path: Path) -> None:
        write_model(self.model, path)
        with open_safetensors(path) as (tensors, metadata):
            self.expectation.check(read_model(tensors, metadata[METADATA_KEY]))

    def pt2(self, path: Path) -> None:
        write_program(self.program, self.model.card, path)
        self.expectation.check(load_program(path, self.model.card))

    def quantized(self, path: Path, precision: Precision) -> None:
        """It computes other numbers than the model does, so its own scores are its check."""
        if (form := self.model.quantization) is None or form.precision != precision:
            raise ExportError(
                f"the model has no {precision} form, or its weights have changed since; end a "
                f'job with {{"type": "quantize", "precision": "{precision}"}}'
            )
        file = quantized_file(self.model)
        path.write_bytes(with_fixed_batch(file, self.model.card))
        reloaded = load_onnx(file)
        for inputs, expected in self.expectation.cases:
            if [t.shape for t in reloaded(*inputs)] != [t.shape for t in expected]:
                raise ExportError(f"at a batch of {len(inputs[0])}, its outputs have other shapes")

    def masked(self, path: Path) -> None:
        state, constants = original_layout(self.model)
        torch.save(state, path)
        self.expectation.check(read_masked(path, constants, self.model), INEXACT)


_FORMATS = {
    ".safetensors": _Exporter.safetensors,
    ".pt2": _Exporter.pt2,
    ".pt": _Exporter.masked,
    ".pth": _Exporter.masked,
}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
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
