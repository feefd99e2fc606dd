"""An image from an image, as a denoiser or an upscaler gives it."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.pictures import SCENE, picture, pixels
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.errors import MismatchError
from secateur.spec.previews import Overlay
from secateur.tasks.base import Side, Task, changed_samples
from secateur.tasks.heads import is_map
from secateur.tasks.metric import Metric, Rows
from secateur.tasks.regression import Pairs

_SHOWN_SCENES = 3
_RANGES, _OVERSHOOT = ((0, 1), (-1, 1), (0, 255)), 0.25
_LEAST_ERROR = 1e-10  # 100 dB stands for no error at all


class ImageToImage(Task):
    batch_size = 8

    @classmethod
    def fits(cls, model: Model) -> bool:
        return is_map(model)

    def metric(self) -> Metric:
        return Psnr(self.pairs)

    def pairs(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        ours, targets = self.main(output), batch.labels
        assert targets is not None
        targets = targets[:, None] if targets.ndim == 3 else targets
        if targets.shape[2:] != ours.shape[2:] == targets.shape[1:3]:  # as the model's inputs are
            targets = targets.movedim(3, 1)
        if targets.shape[2:] != ours.shape[2:] or targets.shape[1] not in (1, ours.shape[1]):
            raise MismatchError(
                f"the model gives images of shape {tuple(ours.shape[1:])}, and the targets have "
                f"{tuple(targets.shape[1:])}; give targets of the output's size and channels"
            )
        return ours.flatten(1), targets.expand_as(ours).flatten(1).float()

    def loss(self, output: Any, batch: Batch) -> Tensor:
        """Squared error, on the scale that the divergence has, so that the two can be weighed."""
        ours, targets = self.pairs(output, batch)
        return (ours - targets).square().mean(1) / (targets.square().mean() + 1e-12)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.main(output)

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        if not (split.has_images and len(chosen := changed_samples(before, after, _SHOWN_SCENES))):
            return {}
        batch = split.take(chosen)
        was, now = (self.main(side.predict(batch)).cpu() for side in (before, after))
        targets = (
            batch.labels
            if batch.labels is None
            else batch.labels.reshape(len(batch), -1, *was.shape[2:])
        )
        overlays = tuple(
            Overlay(
                picture=picture(image, SCENE),
                label=None if targets is None else picture(targets[row], SCENE),
                before=picture(was[row], SCENE),
                after=picture(now[row], SCENE),
            )
            for row, image in enumerate(pixels(batch.main_input, self.card))
        )
        return {"overlays": overlays}


class Psnr(Metric):
    """Of the whole split's mean squared error, for the targets' range. Outputs are not clipped."""

    name = "psnr"

    def __init__(self, pairs: Pairs) -> None:
        super().__init__()
        self._pairs = pairs

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 5): the mean squared error, and the targets' mean, mean square, least and most."""
        ours, targets = (x.double() for x in self._pairs(output, batch))
        terms = (ours - targets).square(), targets, targets.square()
        return torch.stack([*(term.mean(1) for term in terms), *targets.aminmax(dim=1)], 1)

    def score_of(self, rows: Rows) -> float:
        return self._decibels(rows[:, 0].mean())

    def chance(self) -> float:
        """That of a flat grey."""
        mean, square = self.rows[:, 1:3].mean(0)
        return self._decibels(square - mean**2)

    @cached_property
    def _peak(self) -> float:
        """The usual range that the targets lie in, or else their own."""
        least, most = self.rows[:, 3].min(), self.rows[:, 4].max()
        for low, high in _RANGES:
            margin = _OVERSHOOT * (high - low)
            if low - margin <= least and (high <= 1 or most > margin) and most <= high + margin:
                return high - low
        return float(most - min(least, 0))

    def _decibels(self, error: float) -> float:
        return -10 * math.log10(max(error / self._peak**2, _LEAST_ERROR))

    def drop_of(self, before: float, after: float) -> float:
        """The relative rise of the mean squared error."""
        return 10 ** ((before - after) / 10) - 1

    @property
    def loss(self) -> float:
        return float(self.rows[:, 0].mean())
