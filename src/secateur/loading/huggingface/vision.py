"""A Hugging Face image model's preprocessing, input and outputs."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from secateur.loading.huggingface.networks import Blueprint, keep_outputs, replace_outputs
from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card, ModelOptions
from secateur.spec.tasks import TASKS

_PREPROCESSOR = "preprocessor_config.json"
_DEFAULT_SIDE = 224
_CROPS_BELOW = 384
"""ConvNeXt's processor crops by `crop_pct` only for smaller images, and stretches larger ones."""


class VisionModel:
    def __init__(self, repository: Repository, blueprint: Blueprint, options: ModelOptions) -> None:
        self.blueprint = blueprint
        processor = _read_processor(repository, blueprint.config)
        fields = _geometry(processor) | _values(processor) if processor else {}
        side = getattr(blueprint.config, "image_size", None) or _DEFAULT_SIDE
        sides = fields.pop("sides", (side, side) if isinstance(side, int) else side)
        size = options.input_size or (getattr(blueprint.config, "num_channels", 3), *sides)
        if len(size) != 3:
            raise InvalidRequestError("input_size: an image model's is [channels, height, width]")
        if blueprint.detections or TASKS[blueprint.task].dense:  # the outputs keep the frame
            fields |= {"resize": "stretch", "crop": 1.0}
        self.card = Card(input_size=size, detections=blueprint.detections, **fields)

    def attach(self, network: Any) -> tuple[dict[str, Tensor], Card]:
        """Give the network its final outputs. Returns an example of its input, and its card."""
        if self.blueprint.head:
            keep_outputs(network, self.blueprint.outputs)
        else:
            replace_outputs(network, _features)
        return {"pixel_values": torch.randn(2, *self.card.input_size)}, self.card


def _features(_network: Any, _inputs: Any, output: Any) -> dict[str, Tensor]:
    """A backbone's pooled features; where it pools none, its first token or its maps' means."""
    states, pooled = output.last_hidden_state, output.get("pooler_output")
    if pooled is None:
        pooled = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
    return {"pooler_output": pooled.flatten(1), "last_hidden_state": states}


def _read_processor(repository: Repository, config: Any) -> Any:
    """Through its class, whose defaults fill what the file leaves out."""
    from transformers import AutoImageProcessor

    if (given := repository.json(_PREPROCESSOR)) is None:
        return None
    given.pop("auto_map", None)
    with TemporaryDirectory() as folder:
        Path(folder, _PREPROCESSOR).write_text(json.dumps(given))
        Path(folder, CONFIG).write_text(json.dumps({"model_type": config.model_type}))
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def _geometry(processor: Any) -> dict[str, Any]:
    size = getattr(processor, "size", None) or {}
    shortest, height, width = map(size.get, ("shortest_edge", "height", "width"))
    if getattr(processor, "do_center_crop", False):
        sides = (processor.crop_size["height"], processor.crop_size["width"])
        return {"sides": sides, "crop": min(sides[0] / (shortest or height or sides[0]), 1.0)}
    if height and width:
        return {"sides": (height, width), "resize": "stretch"}
    if not shortest:
        return {}
    if (share := getattr(processor, "crop_pct", None)) and shortest >= _CROPS_BELOW:
        return {"sides": (shortest, shortest), "resize": "stretch"}
    return {"sides": (shortest, shortest), "crop": share or 1.0}


def _values(processor: Any) -> dict[str, Any]:
    """The filter, the channels' order, and a mean and a deviation for pixels from 0 to 1."""
    mean, std = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    if getattr(processor, "do_normalize", False):
        mean, std = mean.new_tensor(processor.image_mean), std.new_tensor(processor.image_std)
    scale = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    resample = getattr(processor, "resample", Resampling.BILINEAR)
    name = (resample if hasattr(resample, "name") else Resampling(resample)).name.lower()
    return {
        "mean": (mean / scale).reshape(-1).tolist(),
        "std": (std / scale).reshape(-1).tolist(),
        "interpolation": name if name in ("bicubic", "nearest", "lanczos") else "bilinear",
        "channel_order": "bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
    }
