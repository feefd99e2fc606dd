"""Random changes to a batch of training images, and to their masks alike."""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.data.dataset import IGNORE
from secateur.data.image_shape import SMALL, Floats
from secateur.data.samples import Samples
from secateur.spec.datasets import Augmentation
from secateur.spec.models import Card

# A mirror changes the meaning of digits, letters and directions. Bare numbers could be any of them.
_SYMBOL = re.compile(
    r"((digit|letter|class|label)\W?_?)?(\d+|[a-z]|zero|one|two|three|four|five|six|seven|eight|nine)",
    re.IGNORECASE,
)
_DIRECTION = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)
_MAX_ASPECT = 4 / 3


@dataclass(frozen=True)
class AugmentationPolicy:
    """An `Augmentation` with nothing left unset.

    Every image has a row of `DRAWS` uniform numbers that decides its changes, so the result does
    not depend on which process or thread prepares it.
    """

    DRAWS = 10

    flip: bool
    shift: float
    area: float
    color: float = 0.0

    @classmethod
    def choose(cls, wanted: Augmentation, samples: Samples, card: Card) -> Self:
        classes = card.classes or ()
        masks = card.task_info.dense
        symbols = 2 * sum(bool(_SYMBOL.fullmatch(name)) for name in classes) >= len(classes)
        flip = (masks or not symbols) and not any(_DIRECTION.search(name) for name in classes)
        channels, height, width = samples.shape or card.input_size
        if masks:
            shift, area = 0.0, 0.5
        elif min(height * width, math.prod(card.input_size[1:])) <= SMALL:
            shift, area = 0.125 if channels > 1 else 0.0625, 1.0
        else:
            shift, area = 0.0, 0.35
        stated = wanted.model_dump(exclude_none=True)
        if samples.normalized:  # Brightness has no meaning once the pixels' own scale is gone.
            del stated["color"]
        return replace(cls(flip, shift, area), **stated)

    def crops(self, draws: Floats) -> Floats | None:
        """(N, 4): the area, aspect, x and y of each crop, which is taken while decoding."""
        if self.area == 1:
            return None
        area = self.area + (1 - self.area) * draws[:, 0]
        aspect = _MAX_ASPECT ** (2 * draws[:, 1] - 1)
        return np.column_stack([area, aspect, draws[:, 2:4]])

    def apply(
        self, images: Tensor, masks: Tensor | None, draws: Floats
    ) -> tuple[Tensor, Tensor | None]:
        """Everything but the crop. Float (N, C, H, W), and (N, H, W) labels."""
        chance = torch.from_numpy(draws).float().to(images.device, non_blocking=True)
        if self.color:
            images = _jitter(images, 1 + self.color * (2 * chance[:, 7:10] - 1))
        if masks is not None:
            masks = self._move(masks[:, None], chance[:, 4:7], IGNORE)[:, 0]
        return self._move(images, chance[:, 4:7], 0), masks

    def _move(self, images: Tensor, chance: Tensor, fill: int) -> Tensor:
        count, _, height, width = images.shape
        if self.shift:
            down, across = round(self.shift * height), round(self.shift * width)
            padded = F.pad(images, (across, across, down, down), value=fill)
            windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # (N, C, tops, lefts, H, W)
            top = (chance[:, 0] * (2 * down + 1)).long().clamp(max=2 * down)
            left = (chance[:, 1] * (2 * across + 1)).long().clamp(max=2 * across)
            images = windows[torch.arange(count, device=images.device), :, top, left]
        if self.flip:
            images = torch.where(chance[:, 2, None, None, None] < 0.5, images.flip(3), images)
        return images


def _jitter(images: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors.T[..., None, None, None]
    images = images * brightness
    images = torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast)
    images = torch.lerp(images.mean(dim=1, keepdim=True), images, saturation)
    return images.clamp(0, 1)
