"""A decoder as a folder for `transformers`, with its quantised layers as compressed-tensors."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from secateur.formats.checkpoints import open_safetensors
from secateur.language.decoder import Decoder
from secateur.language.families import EMBEDDING
from secateur.language.grids import GRIDS, Rounded
from secateur.language.probe import TOLERANCE, logit_error
from secateur.language.storage import DECODER_KEY, write_settings
from secateur.loading.huggingface import calling_transformers
from secateur.loading.huggingface.repository import CONFIG
from secateur.spec.errors import ExportError, InvalidRequestError
from secateur.spec.language import TRANSFORMERS

WEIGHTS = "model.safetensors"
BITS = {"Q4_0": 4, "Q8_0": 8}
"""The types that compressed-tensors has too: symmetric integers, with a scale for every 32."""


def save_pretrained(model: Decoder, folder: Path, weights: str = WEIGHTS) -> dict[str, Path]:
    """Gives the files. The config names the file of `weights`, if that is not the usual one."""
    if (folder / weights).is_file():
        with open_safetensors(folder / weights) as (_, metadata):
            if any(DECODER_KEY.startswith(key) for key in metadata):
                raise InvalidRequestError(
                    f"folder: {folder / weights} is a model in Secateur's own format, and would be "
                    "lost; give another folder"
                )
    with drafted(model, folder, weights) as draft:
        return {file.name: file.replace(folder / file.name) for file in sorted(draft.iterdir())}


@contextmanager
def drafted(model: Decoder, parent: Path, weights: str = WEIGHTS) -> Iterator[Path]:
    """The whole folder, checked, under a name of its own inside `parent`."""
    # GGUF's types are no use to transformers, which gets the float weights in their place.
    model = model if model.runtime == TRANSFORMERS else model.in_float()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=parent, prefix=".draft-") as scratch:
            write_pretrained(model, folder := Path(scratch), weights)
            if (error := logit_error(model, load_pretrained(folder))) > TOLERANCE:
                raise ExportError(f"in transformers the model's logits are off by {error:.0%}")
            yield folder
    except OSError as error:
        raise ExportError(f"{parent} was not written: {error.strerror or error}") from error


def write_pretrained(model: Decoder, folder: Path, weights: str = WEIGHTS) -> None:
    write_settings(model, folder)
    config = json.loads((folder / CONFIG).read_bytes())
    config["dtype"] = str(model.weights[EMBEDDING].dtype).removeprefix("torch.")
    if model.rounded:
        config["quantization_config"] = _quantization_config(model)
    if weights != WEIGHTS:
        config["transformers_weights"] = weights
    (folder / CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
    save_file(dict(_tensors(model)), folder / weights, {"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / weights)  # safetensors makes its files private


def load_pretrained(folder: Path) -> Any:
    """As a user would."""
    from transformers import AutoModelForCausalLM

    with calling_transformers():
        return AutoModelForCausalLM.from_pretrained(folder)


def pretrained_size(model: Decoder) -> int:
    """Of the file of weights. Its header is a line of JSON for each tensor."""
    entries, size = {"__metadata__": {"format": "pt"}}, 0
    for key, tensor in _tensors(model):
        places = [10 * model.params] * 2  # at least as long as the true ones
        entries[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": places}  # type: ignore[dict-item]
        size += tensor.nbytes
    return size + len(json.dumps(entries, separators=(",", ":"))) + 16


def _tensors(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    family, dtype = model.architecture.family, model.weights[EMBEDDING].dtype
    for name, tensor in model.weights.items():
        key = family.path(name)
        if name in model.rounded:
            packed, scales = _packed(model.rounded[name])
            yield f"{key}_packed", packed
            yield f"{key}_scale", scales.to(dtype)
            yield f"{key}_shape", torch.tensor(tensor.shape)
        else:
            turned = family.transposed and name.startswith("blk.") and tensor.ndim == 2
            yield key, (tensor.T if turned else tensor).to(dtype).contiguous()


def _packed(rounded: Rounded) -> tuple[Tensor, Tensor]:
    """Unsigned codes side by side in 32-bit words, and the scales."""
    bits = BITS[rounded.type]
    blocks = rounded.blocks.unflatten(1, (-1, 2 + 4 * bits))
    scales, codes = blocks[..., :2].contiguous().view(torch.half)[..., 0], blocks[..., 2:]
    if bits == 4:  # GGUF pairs a code with the one 16 on, and compressed-tensors with the next
        codes = torch.cat([codes & 15, codes >> 4], 2)
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    else:
        codes = codes + 128
    return codes.flatten(1).contiguous().view(torch.int32), scales


def _quantization_config(model: Decoder) -> dict[str, Any]:
    types = {layer: model.types[name] for layer, name in model.layer_names().items()}
    used = [kind for kind in BITS if kind in types.values()]
    groups = {
        f"group_{place}": {
            # vLLM fuses layers, so it matches a class more surely than names.
            "targets": [n for n in types if types[n] == kind] if len(used) > 1 else ["Linear"],
            "weights": {
                "num_bits": BITS[kind],
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": GRIDS[kind].block,
            },
        }
        for place, kind in enumerate(used)
    }
    embedding = model.architecture.family.layer_name(EMBEDDING)
    floats = {"lm_head", *(layer for layer in types if types[layer] not in BITS)} - {embedding}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(floats),
    }
