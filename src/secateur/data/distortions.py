"""Differentiable augmentations: those of DSA (Zhao and Bilen, 2021) and of DC.

They work on normalised images, so zero padding is the mean colour. Parameters are sampled apart
from their use, so that a real and a synthetic batch can share them (DSA's Siamese augmentation).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.spec.distortions import DcAugmentation, DsaAugmentation, DsaOperation

Distortion = DsaAugmentation | DcAugmentation
Operation = Callable[[Tensor, Tensor, Any], Tensor]
"""Images (N, C, H, W), three uniform numbers for each (N, 3), and the strengths."""


@dataclass(frozen=True)
class DistortionParameters:
    """The sampled parameters of an augmentation: a row for each image, or one row for all."""

    options: Distortion
    operations: tuple[str, ...]
    numbers: Tensor
    """(rows, operations, 4), uniform. The last of the four chooses among DC's operations."""

    @classmethod
    def new(
        cls, options: Distortion, random: np.random.Generator, rows: int, *, mirror: bool = True
    ) -> Self:
        """Sample the parameters. `mirror` says whether a flip preserves the classes."""
        suitable = [name for name in get_args(DsaOperation) if mirror or name != "flip"]
        operations = tuple(options.operations or suitable)
        if isinstance(options, DsaAugmentation) and options.per_batch == "one":
            operations = (operations[random.integers(len(operations))],)
        numbers = random.random((rows, len(operations), 4), dtype=np.float32)
        return cls(options, operations, torch.from_numpy(numbers))

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, numbers=self.numbers[rows])

    def __call__(self, images: Tensor) -> Tensor:
        if len(images) == 0:
            return images
        numbers = self.numbers[: len(images)].to(images.device).expand(len(images), -1, -1)
        chosen = numbers[:, :, 3].argmax(1)[:, None, None, None]
        for index, name in enumerate(self.operations):
            if isinstance(self.options, DsaAugmentation):
                images = _DSA[name](images, numbers[:, index, :3], self.options)
            else:
                changed = _DC[name](images, numbers[:, index, :3], self.options)
                images = torch.where(chosen == index, changed, images)
        return images


def _color(images: Tensor, numbers: Tensor, options: DsaAugmentation) -> Tensor:
    brightness, saturation, contrast = numbers.T[..., None, None, None]
    images = images + (brightness - 0.5) * options.brightness
    images = images.mean(1, keepdim=True).lerp(images, saturation * options.saturation)
    return images.mean((1, 2, 3), keepdim=True).lerp(images, contrast + options.contrast)


def _crop(images: Tensor, numbers: Tensor, options: Distortion) -> Tensor:
    """A shift by whole pixels."""
    sides = images.new_tensor(images.shape[:1:-1])  # (width, height)
    if isinstance(options, DsaAugmentation):
        most = (options.crop * sides + 0.5).floor()
    else:
        most = torch.full_like(sides, options.crop)
    pixels = (numbers[:, :2] * (2 * most + 1)).floor() - most
    return _warp(images, torch.diag_embed(torch.ones_like(pixels)), 2 * pixels / sides, "nearest")


def _cutout(images: Tensor, numbers: Tensor, options: DsaAugmentation) -> Tensor:
    """Blank a rectangle whose centre may lie anywhere in the image."""

    def covered(side: int, place: Tensor) -> Tensor:
        length = int(options.cutout * side + 0.5)
        start = (place * (side + 1 - length % 2)).floor() - length // 2
        offsets = torch.arange(side, device=images.device) - start[:, None]  # (N, side)
        return (offsets >= 0) & (offsets < length)

    rows, columns = covered(images.shape[2], numbers[:, 0]), covered(images.shape[3], numbers[:, 1])
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _flip(images: Tensor, numbers: Tensor, _: Distortion) -> Tensor:
    return torch.where(numbers[:, 0, None, None, None] < 0.5, images.flip(3), images)


def _scale(images: Tensor, numbers: Tensor, options: Distortion) -> Tensor:
    if isinstance(options, DsaAugmentation):
        shrinking = 1 / options.scale + numbers[:, :2] * (options.scale - 1 / options.scale)
    else:
        shrinking = 1 / (1 + options.scale * (2 * numbers[:, :2] - 1))
    return _warp(images, torch.diag_embed(shrinking))


def _rotate(images: Tensor, numbers: Tensor, options: Distortion) -> Tensor:
    angle = torch.deg2rad(options.rotate * (2 * numbers[:, 0] - 1))
    cos, sin = angle.cos(), angle.sin()
    aspect = images.shape[3] / images.shape[2]  # or an oblong image would be sheared
    return _warp(images, torch.stack([cos, -sin / aspect, sin * aspect, cos], 1).view(-1, 2, 2))


def _noise(images: Tensor, numbers: Tensor, options: DcAugmentation) -> Tensor:
    randoms = map(np.random.default_rng, (numbers * 2**24).long().tolist())
    noise = np.stack([random.standard_normal(images.shape[1:], np.float32) for random in randoms])
    return images + options.noise * torch.from_numpy(noise).to(images.device)


def _warp(
    images: Tensor, linear: Tensor, shift: Tensor | None = None, mode: str = "bilinear"
) -> Tensor:
    """Each pixel p is read from `linear` (N, 2, 2) @ p + `shift` (N, 2); p is (x, y) in ±1."""
    shift = torch.zeros_like(linear[:, 0]) if shift is None else shift
    theta = torch.cat([linear, shift[..., None]], dim=2)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, align_corners=False)


_DSA: dict[str, Operation] = {
    "color": _color,
    "crop": _crop,
    "cutout": _cutout,
    "flip": _flip,
    "scale": _scale,
    "rotate": _rotate,
}
_DC: dict[str, Operation] = {"crop": _crop, "scale": _scale, "rotate": _rotate, "noise": _noise}
