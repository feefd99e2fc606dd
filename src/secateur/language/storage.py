"""A decoder's `model.safetensors`: its tensors, with all the rest as JSON in the metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from safetensors.torch import save_file
from torch import Tensor

from secateur.formats.checkpoints import open_safetensors
from secateur.formats.encoding import Strict
from secateur.language.decoder import Decoder
from secateur.spec.errors import ExportError
from secateur.spec.language import GgufType
from secateur.spec.models import Card

DECODER_KEY = "secateur.decoder"
BLOCKS = ".blocks."
"""Starts the key of a quantised matrix's bytes."""
GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"

SettingsFile = Literal[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


class DecoderHeader(Strict):
    version: Literal[1] = 1
    card: Card
    files: dict[SettingsFile, str]
    """The text of each, as `transformers` writes it."""
    types: dict[str, GgufType]
    """Of the quantised matrices."""
    runtime: str | None


def write_settings(model: Decoder, folder: Path) -> None:
    """All of a folder for `transformers` but the weights."""
    model.tokenizer.save_pretrained(folder)
    model.architecture.config.to_json_file(folder / "config.json", use_diff=False)
    if model.generation:
        (folder / GENERATION).write_text(json.dumps(model.generation, indent=2), "utf-8")


def stored_tensors(model: Decoder) -> Mapping[str, Tensor]:
    return {**model.weights, **{BLOCKS + name: r.blocks for name, r in model.rounded.items()}}


def write_decoder(model: Decoder, path: Path) -> None:
    with TemporaryDirectory() as folder:
        write_settings(model, Path(folder))
        files = {file.name: file.read_text("utf-8") for file in Path(folder).iterdir()}
    types = {name: rounded.type for name, rounded in model.rounded.items()}
    header = DecoderHeader(card=model.card, files=files, types=types, runtime=model.runtime)
    tensors = {name: tensor.contiguous() for name, tensor in stored_tensors(model).items()}
    save_file(tensors, path, {DECODER_KEY: header.model_dump_json()})
    with open_safetensors(path) as (stored, _):
        if not all(torch.equal(stored[name].read(), each) for name, each in tensors.items()):
            raise ExportError(f"{path.name} does not hold the model's tensors; write it again")
