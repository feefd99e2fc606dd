"""What timm knows of a model's preprocessing and classes."""

from collections.abc import Mapping
from typing import Any

from secateur.spec.classes import imagenet

_RESIZES = {"squash": "stretch", "border": "letterbox"}


def from_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """The card's fields that a timm `pretrained_cfg` gives."""
    names = imagenet().values() if config.get("num_classes") == len(imagenet()) else ()
    return {
        "mean": config.get("mean"),
        "std": config.get("std"),
        "resize": _RESIZES.get(config.get("crop_mode", "center")),
        "crop": config.get("crop_pct") or 1.0,
        "interpolation": "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        "classes": tuple(map(str, config.get("label_names") or names)) or None,
    }
