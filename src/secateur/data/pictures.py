"""Thumbnails of image tensors, as data URLs for reports and web pages."""

import base64
import colorsys
import io

import torch
from PIL import Image
from torch import Tensor

from secateur.data.image_shape import convert
from secateur.spec.models import Card

THUMBNAIL, SCENE = 128, 320  # pixels across
_CRISP_SIDE = 64  # images up to this size are saved losslessly


def picture(image: Tensor, side: int) -> str:
    """A (C, H, W) image as a data URL, at most `side` pixels across."""
    drawn = Image.fromarray(_rgb(image).mul(255).round().byte().permute(1, 2, 0).numpy())
    drawn.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind = "png" if max(drawn.size) <= _CRISP_SIDE else "jpeg"
    drawn.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def pixels(images: Tensor, card: Card) -> Tensor:
    """A model's normalised inputs, back in 0..1."""
    return convert(
        images, card, card.model_copy(update={"mean": None, "std": None, "channel_order": "rgb"})
    )


def overlay(image: Tensor, mask: Tensor, side: int) -> str:
    """An image tinted by an (H, W) mask of classes. Negative pixels are left as they are."""
    classes, positions = mask.unique(return_inverse=True)
    palette = torch.tensor([_rgb_of(index) for index in classes.tolist()])
    tint, plain = palette[positions].permute(2, 0, 1), _rgb(image)
    return picture(torch.where(mask < 0, plain, plain.lerp(tint, 0.6)), side)


def color(index: int) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in _rgb_of(index))


def _rgb_of(index: int) -> tuple[float, float, float]:
    """A class's colour. Hues step by the golden angle, so neighbouring classes stay distinct."""
    return colorsys.hls_to_rgb((0.58 + 0.618034 * index) % 1, (0.55, 0.4, 0.68)[index % 3], 0.8)


def _rgb(image: Tensor) -> Tensor:
    """Three channels in 0..1. Values on some other scale are stretched to fit."""
    image = image.float().nan_to_num()
    image = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    low, high = image.aminmax()
    if low < -0.05 or high > 1.05:
        image = (image - low) / (high - low).clamp(min=1e-12)
    return image.clamp(0, 1)
