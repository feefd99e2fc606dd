"""The two kinds of model, a graph and a decoder, for the callers that take either."""

from os import PathLike
from pathlib import Path
from typing import Any

from secateur.cost.macs import count_macs, count_params
from secateur.language import delivery
from secateur.language.loading import load_decoder
from secateur.language.model import LanguageModel
from secateur.language.quantization import precision_for
from secateur.loading import models
from secateur.loading.huggingface import PREFIX
from secateur.model.module import Model
from secateur.native import hub_folder
from secateur.report import previews
from secateur.runtimes import export
from secateur.spec.language import LLAMA_CPP
from secateur.spec.models import ModelOptions
from secateur.spec.previews import Previews
from secateur.spec.runtimes import Precision

AnyModel = Model | LanguageModel


def load_model(path: str | PathLike[str] | None = None, **options: Any) -> AnyModel:
    """Read a model file of any kind or `hf:ORG/NAME`, or build one. See `ModelOptions`.

    A checkpoint needs its `architecture`; a `.pt2`, ONNX or a file of Secateur's does not. An
    architecture with no file has seeded random weights, unless it is `pretrained`. Nothing in a
    file is ever imported or run as code. One that writes text gives a `LanguageModel`.
    """
    if isinstance(path, str) and path.startswith(PREFIX) and not Path(path).exists():
        path, options = None, {"architecture": path, "pretrained": True} | options
    parsed = ModelOptions.parse(options)
    parsed.check_source(has_file=path is not None)
    if isinstance(path, str | PathLike | None) and (
        decoder := load_decoder(None if path is None else Path(path), parsed)
    ):
        return decoder
    return models.load_model(path, **options)


def deliver(model: AnyModel, folder: Path) -> export.Delivery:
    """Write the files that it is deployed and loaded from."""
    if isinstance(model, LanguageModel):
        return delivery.deliver(model, folder)
    return export.deliver(model, folder)


def deliver_layout(model: AnyModel, folder: Path) -> export.Delivery:
    """Make the folder one that Hugging Face's libraries load, where that applies."""
    if isinstance(model, LanguageModel):
        return delivery.deliver_layout(model, folder)
    return hub_folder.deliver_layout(model, folder)


def deliver_archive(model: AnyModel, folder: Path) -> export.Delivery:
    """`pretrained.zip`, for a model from Hugging Face."""
    if isinstance(model, LanguageModel):
        return delivery.deliver_archive(model, folder)
    return hub_folder.deliver_archive(model, folder)


def counts(model: AnyModel) -> dict[str, int]:
    if isinstance(model, LanguageModel):
        return {"macs": model.macs, "params": model.params}
    return {"macs": count_macs(model), "params": count_params(model)}


def precision_of(model: AnyModel) -> Precision | None:
    """Of its deployed file. None where that holds the weights as they are."""
    if isinstance(model, LanguageModel):
        return precision_for(model.types) if model.rounded or model.runtime == LLAMA_CPP else None
    return model.quantization.precision if model.quantization else None


def previews_of(model: AnyModel) -> Previews:
    return (
        Previews(card=model.card) if isinstance(model, LanguageModel) else previews.of_model(model)
    )
