"""A card's preprocessing, measured from the model's own image processor.

Every processor class reads its settings in its own way. So the processor is run: flat colours show
what it does to values, a ramp shows how much of an image it keeps, and pictures of several shapes
check the result.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional

from secateur.data.image_processors import framing_settings, inert_settings, process
from secateur.data.image_shape import ImageShape, normalize
from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.model.limits import check_limit
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import Card, ModelOptions

_SETTINGS = "preprocessor_config.json"
_DEFAULT_SIDE = 224
_LONGEST_SIDE = 4096
_TOLERANCE = 0.05
"""Of a picture's contrast. Rounding a crop of 224 pixels the other way moves it by about 0.03."""
_PROBE_SCALES = ((1.5, 1.5), (1.25, 2.0), (2.25, 1.5), (0.5, 0.75))
"""The heights and the widths of the pictures that check it, in those of the model's input."""


def image_card(repository: Repository, config: Any, options: ModelOptions, *, dense: bool) -> Card:
    """The input's size and preprocessing. A `dense` model's outputs keep the image's frame."""
    side = getattr(config, "image_size", None) or _DEFAULT_SIDE
    size = (getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    card = Card(input_size=size, resize="stretch" if dense else None)
    if (processor := _read_processor(repository, config, options)) is None:
        return card
    try:
        card = _with_values(processor, card)
        if options.resize or options.crop:
            return card
        return (_with_whole_image if dense else _with_framing)(processor, card)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        if options.mean and options.std and options.resize:
            return card
        raise InvalidModelError(
            f"its {type(processor).__name__} cannot be followed ({error!s:.200}); state the "
            "preprocessing with `input_size`, `resize`, `mean` and `std`"
        ) from error


def _read_processor(repository: Repository, config: Any, options: ModelOptions) -> Any:
    """Through its class, whose defaults fill what the file leaves out."""
    from transformers import AutoImageProcessor

    nested = (repository.json("processor_config.json") or {}).get("image_processor")
    read = repository.json if options.mean else repository.decisive_json
    if (given := nested or read(_SETTINGS)) is None:
        return None
    with TemporaryDirectory() as folder:
        Path(folder, _SETTINGS).write_text(json.dumps(inert_settings(given)))
        Path(folder, CONFIG).write_text(json.dumps({"model_type": config.model_type}))
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    for name in ("size", "crop_size", "pad_size"):
        sides = dict(getattr(processor, name, None) or {})
        sides.pop("longest_edge", None)  # it only ever shrinks an image
        longest = max(filter(None, sides.values()), default=0)
        check_limit(f"pixels a side in its processor's {name}", longest, _LONGEST_SIDE)
    return processor


def _with_values(processor: Any, card: Card) -> Card:
    """The size that it gives, its filter, its order of channels, and its mean and deviation."""
    channels, *sides = card.input_size
    stated = getattr(processor, "size", None) or {}
    if stated.get("height") and getattr(processor, "do_resize", True):
        sides = [stated["height"], stated["width"]]
    colours = torch.zeros(3, channels, 1, 1, dtype=torch.uint8)  # black, white and red
    colours[1], colours[2, 0] = 255, 255
    flat = process(processor, colours.repeat(1, 1, *sides))
    if flat.ndim != 4 or flat.shape[1] != channels:
        raise ValueError(f"it gives the shape {list(flat.shape[1:])}, for {channels} channels")
    black, white, red = flat[:, :, flat.shape[2] // 2, flat.shape[3] // 2].double()
    if not (white > black).all():
        raise ValueError("it does more to pixels than shift and scale them")
    resample = getattr(processor, "resample", None)
    name = Resampling(resample).name.lower() if isinstance(resample, int) else ""
    fields = {
        "input_size": flat.shape[1:],
        "mean": _without_noise(black / (black - white)),
        "std": _without_noise(1 / (white - black)),
        "interpolation": name if name in ("bicubic", "nearest", "lanczos") else "bilinear",
        "channel_order": "rgb" if red[0] > black[0] else "bgr",
    }
    return Card(**dict(card) | fields)


def _with_framing(processor: Any, card: Card) -> Card:
    """With the `resize` and `crop` that give the processor's pixels, or else with the processor."""
    pairs = _probes(processor, card)
    if len(pairs) < len(_PROBE_SCALES):
        return _with_whole_image(processor, card)
    share = _kept_share(processor, card)
    plain = [card.model_copy(update={"resize": way, "crop": share}) for way in (None, "stretch")]
    own = card.model_copy(update={"resize": "stretch", "processor": framing_settings(processor)})
    for candidate in (*plain, own):
        if (error := _error(candidate, pairs)) < _TOLERANCE:
            return candidate
    raise ValueError(f"the nearest pixels are {error:.0%} off")


def _with_whole_image(processor: Any, card: Card) -> Card:
    """For a graph of one size that must see all of each image, whatever the processor does."""
    channels, height, width = card.input_size
    white = torch.full((1, channels, height, 2 * width), 255, dtype=torch.uint8)
    wide = process(processor, white)
    pads = wide.shape[1:] == card.input_size and wide.std((2, 3)).max() > 1e-3
    card = card.model_copy(update={"resize": "letterbox" if pads else "stretch"})
    pairs = _probes(processor, card)
    if len(pairs) == len(_PROBE_SCALES) and _error(card, pairs) < _TOLERANCE:
        return card
    how = "centred in" if pads else "stretched to"
    return card.with_notes(
        [f"Each image is {how} {height}x{width} whole, where its processor frames it otherwise."]
    )


def _probes(processor: Any, card: Card) -> list[tuple[Tensor, Tensor]]:
    """Smooth pictures, each with what the processor makes of it, if that has the card's size."""
    channels, height, width = card.input_size
    generator, pairs = torch.Generator().manual_seed(0), []
    for taller, wider in _PROBE_SCALES:
        blots = 255 * torch.rand(1, channels, 4, 4, generator=generator)
        sides = round(taller * height), round(wider * width)
        picture = functional.interpolate(blots, sides, mode="bicubic").clamp(0, 255).byte()
        pairs.append((picture, process(processor, picture)))
    return [pair for pair in pairs if pair[1].shape[1:] == card.input_size]


def _kept_share(processor: Any, card: Card) -> float:
    """The share of an image's height that the processor keeps, from the slope left of a ramp."""
    channels, height, width = card.input_size
    ramp = torch.linspace(0, 255, 2 * height)[:, None]
    rows = process(processor, ramp.repeat(1, channels, 1, 2 * width))[0, 0, :, width // 2]
    inner = np.arange(height // 4, height - height // 4)  # clear of borders and padding
    assert card.std
    slope = np.polyfit(inner, rows[inner].numpy(), 1)[0] * card.std[0] * (1 - 0.5 / height)
    return height / min(max(round(1 / max(slope, 1e-9)), height), 10 * height)


def _error(card: Card, pairs: list[tuple[Tensor, Tensor]]) -> float:
    frame, errors = ImageShape.of(card, crop=True), []
    for picture, theirs in pairs:
        ours = normalize(frame.fit_batch(picture / 255), card)
        errors.append(((ours - theirs).square().mean() / theirs.var((2, 3)).mean()).sqrt())
    return float(max(errors))


def _without_noise(values: Tensor) -> list[float]:
    """The processor computes in float32, and 0.485 should stay 0.485."""
    return [float(f"{value:.6g}") + 0.0 for value in values.tolist()]
