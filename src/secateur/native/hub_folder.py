"""Writing a model from Hugging Face as a folder that its own libraries load."""

import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from secateur.formats.checkpoints import open_safetensors
from secateur.formats.storage import METADATA_KEY
from secateur.formats.weights import listing
from secateur.loading.huggingface import calling_transformers
from secateur.loading.huggingface.networks import Blueprint
from secateur.loading.huggingface.repository import CONFIG
from secateur.model.module import Model
from secateur.native.calling import as_function, without_pooling
from secateur.native.hub_onnx import ONNX_FILES, write_onnx
from secateur.native.hub_settings import read_json, write_json, write_settings
from secateur.native.model_card import model_card
from secateur.native.stock_network import StockNetwork, stock_network
from secateur.runtimes.checks import Expectation, exporting, for_inference
from secateur.runtimes.export import Delivery
from secateur.runtimes.ort import in_float32
from secateur.spec.errors import ExportError, InvalidRequestError

ARCHIVE = "pretrained.zip"
_WEIGHTS, _CARD = "model.safetensors", "README.md"
_WEIGHTS_IN_RESULT = "transformers.safetensors"
"""A result's own `model.safetensors` is in Secateur's format. Its config names this one."""


@dataclass(frozen=True)
class _Draft:
    folder: Path
    notes: tuple[str, ...]

    def files(self) -> dict[str, Path]:
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path for path in paths}


def save_pretrained(model: Model, folder: Path) -> Path:
    if model.card.pretrained is None:
        raise InvalidRequestError(
            "save_pretrained: the model does not come from transformers, or was saved by a release "
            "that did not keep its config; load its source by hf:NAME or from its folder, or use "
            "apply_to(net) or save(path)"
        )
    if _is_secateurs(folder / _WEIGHTS):
        raise InvalidRequestError(
            f"folder: {folder / _WEIGHTS} is a model in Secateur's own format, and would be lost; "
            "give another folder"
        )
    with _drafted(model, folder, needs_weights=True) as draft:
        _move(draft.files(), folder)
    for note in draft.notes:
        warnings.warn(note, stacklevel=3)
    return folder


def deliver_layout(model: Model, folder: Path) -> Delivery:
    """Make a result's folder one that Hugging Face's libraries load, if its model is theirs."""
    if model.card.pretrained is None:
        return Delivery({}, ())
    try:
        with _drafted(model, folder, needs_weights=False) as draft:
            config = read_json(draft.folder / CONFIG) | {"transformers_weights": _WEIGHTS_IN_RESULT}
            write_json(draft.folder / CONFIG, config)
            files = draft.files()
            del files[_CARD]  # the report is there, and perhaps a README of the user's
            if _WEIGHTS in files:
                files[_WEIGHTS_IN_RESULT] = files.pop(_WEIGHTS)
            return Delivery(_move(files, folder), draft.notes)
    except ExportError as error:
        return Delivery({}, (f"{error}.",))


def deliver_archive(model: Model, folder: Path) -> Delivery:
    """`pretrained.zip`, if the model is Hugging Face's: what `save_pretrained` writes."""
    if model.card.pretrained is None:
        return Delivery({}, ())
    try:
        with _drafted(model, folder, needs_weights=False) as draft:
            files = draft.files()
            with zipfile.ZipFile(packed := draft.folder / ARCHIVE, "w") as archive:
                for name, path in files.items():
                    archive.write(path, name)
            return Delivery({ARCHIVE: packed.replace(folder / ARCHIVE)}, draft.notes)
    except ExportError as error:
        return Delivery({}, (f"{error}.",))


@contextmanager
def _drafted(model: Model, folder: Path, *, needs_weights: bool) -> Iterator[_Draft]:
    """The whole folder, checked, under a name of its own inside `folder`."""
    model = for_inference(in_float32(model))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".draft-") as scratch:
            with exporting("The folder for transformers"):
                notes = _write(model, Path(scratch), needs_weights)
            yield _Draft(Path(scratch), tuple(notes))
    except OSError as error:
        raise ExportError(f"{folder} was not written: {error.strerror or error}") from error


def _write(model: Model, folder: Path, needs_weights: bool) -> list[str]:
    """Gives what the user must be told."""
    kind, onnx, remarks = None, [], []
    with calling_transformers():
        blueprint, notes = write_settings(model, folder)
        try:
            stock = _write_weights(without_pooling(model), blueprint, folder)
        except ExportError as error:
            if needs_weights:
                raise
            blueprint.config.to_json_file(folder / CONFIG)
            notes.append(f"Only the ONNX files load in Hugging Face's libraries, since {error}.")
        else:
            kind = blueprint.kind.__name__
            if stock.padding:
                notes.append(_padding_note(model, kind, stock.padding))
            if stock.unused:
                remarks.append(f"Zero, as the outputs never needed it: {listing(stock.unused)}.")
    try:
        onnx = write_onnx(model, blueprint.kind.main_input_name, folder)
    except ExportError as error:
        notes.append(f"onnx/{error}.")
    card = model_card(model, kind, blueprint.head, onnx, [*notes, *remarks])
    (folder / _CARD).write_text(card, "utf-8")
    return notes


def _write_weights(model: Model, blueprint: Blueprint, folder: Path) -> StockNetwork:
    expected = Expectation(model)
    stock = stock_network(model, blueprint.kind, blueprint.config, expected)
    stock.network.save_pretrained(folder)
    expected.check(as_function(blueprint.kind.from_pretrained(folder).eval(), model))
    return stock


def _padding_note(model: Model, kind: str, zeros: int) -> str:
    real = sum(parameter.numel() for parameter in model.parameters())
    return (
        f"The config of {kind} cannot state every cut, so the weights for transformers are padded "
        f"with {zeros:,} zeros, beside {real:,} real ones. They give the same outputs, but are "
        "larger and slower than the model that was measured. The files in onnx/ have no padding."
    )


def _move(files: dict[str, Path], folder: Path) -> dict[str, Path]:
    """An earlier model's files would be loaded in place of those that this one lacks."""
    for stale in {*ONNX_FILES.values(), _WEIGHTS_IN_RESULT} - files.keys():
        (folder / stale).unlink(missing_ok=True)
    plain = files[CONFIG]
    for path in files.values():
        shutil.copymode(plain, path)  # safetensors makes its files private
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        path.replace(folder / name)
    return {name: folder / name for name in files}


def _is_secateurs(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_safetensors(path) as (_, metadata):
        return METADATA_KEY in metadata
