"""Framing images by an image processor of `transformers`, where no `resize` and `crop` can."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from secateur.spec.errors import InvalidModelError

_CLASS_KEY = "image_processor_type"
_REACHES_OUT = re.compile(r"auto_map|.*(path|file).*")
_VALUE_STEPS = (
    "do_rescale", "do_normalize", "do_flip_channel_order", "rescale_offset", "include_top",
)  # fmt: skip


def inert_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A processor's settings, less those that name code, a file or another repository."""
    return {key: value for key, value in settings.items() if not _REACHES_OUT.fullmatch(key)}


def framing_settings(processor: Any) -> str:
    """For `Card.processor`: the JSON of a processor that moves pixels and keeps their values."""
    settings = inert_settings(json.loads(processor.to_json_string()))
    return json.dumps(settings | {step: False for step in _VALUE_STEPS if step in settings})


def process(processor: Any, images: Tensor) -> Tensor:
    """What the processor makes of a batch (N, C, H, W)."""
    batch = processor(list(images), input_data_format="channels_first", return_tensors="pt")
    return batch["pixel_values"].float()


def frame_batch(settings: str, images: Tensor) -> Tensor:
    """(N, C, h, w) in the frame of the processor that has these `framing_settings`."""
    return process(_processor(settings), images)


def frame_image(settings: str, image: Image.Image) -> Image.Image:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    (framed,) = frame_batch(settings, pixels[None])
    return Image.fromarray(framed.round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy())


def checked_settings(settings: str) -> tuple[str, dict[str, Any]]:
    """The name of the processor's class, and its arguments. A card may come from an upload."""
    import transformers  # here, because it takes seconds

    fields = inert_settings(json.loads(settings))
    name = str(fields.pop(_CLASS_KEY, ""))
    if not re.fullmatch(r"\w+ImageProcessor(Pil)?", name) or not hasattr(transformers, name):
        raise InvalidModelError(
            f"transformers {transformers.__version__} has no image processor {name!r:.80}; load "
            "the model with `resize` and `crop`"
        )
    return name, fields


@lru_cache(maxsize=8)
def _processor(settings: str) -> Any:
    name, fields = checked_settings(settings)
    return resolve_name(f"transformers:{name}")(**fields)
