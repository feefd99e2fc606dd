"""One class for each pixel, from (N, C, h, w) logits. One channel is decided by its sign."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.pictures import SCENE, color, overlay, picture, pixels
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.previews import Overlay, Swatch
from secateur.tasks.base import Side
from secateur.tasks.class_scores import ClassScores, resized
from secateur.tasks.confusion import ConfusionMatrix, class_name
from secateur.tasks.heads import is_map, looks_like_its_input
from secateur.tasks.metric import Metric, Rows

_SHOWN_SCENES = 3


class Segmentation(ClassScores):
    batch_size = 4  # each pixel is an example, and a small dataset needs steps more than batches
    balances_classes = True
    decisions = ("argmax", "threshold")

    @classmethod
    def fits(cls, model: Model) -> bool:
        return is_map(model)

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return not looks_like_its_input(model)

    def count_classes(self, model: Model) -> int:
        return model.output_shape[1]

    def metric(self) -> Metric:
        return MeanIoU(self.logits)

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        overlays = self._overlays(before, after, split) if split.has_images else {}
        return {"classes": self.class_changes(before, after, "iou"), **overlays}

    def _overlays(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        """The scenes in which most pixels changed."""
        unlike = torch.as_tensor(before.evaluation.answers != after.evaluation.answers).sum(1)
        batch = split.take(unlike.argsort(descending=True, stable=True)[:_SHOWN_SCENES])
        was, now = (
            resized(self.scores(side.predict(batch)), batch.main_input.shape[2:]).argmax(1).cpu()
            for side in (before, after)
        )
        overlays = tuple(
            Overlay(
                picture=picture(image, SCENE),
                label=None if batch.labels is None else overlay(image, batch.labels[row], SCENE),
                before=overlay(image, was[row], SCENE),
                after=overlay(image, now[row], SCENE),
            )
            for row, image in enumerate(pixels(batch.main_input, self.card))
        )
        seen = torch.cat([m for m in (batch.labels, was, now) if m is not None]).unique().tolist()
        legend = tuple(
            Swatch(name=class_name(self.card, i), color=color(i)) for i in seen if i >= 0
        )
        return {"overlays": overlays, "legend": legend}


class MeanIoU(ConfusionMatrix):
    """Over the classes that occur as labels."""

    name = "miou"

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 3, C): each image's margins. An image with no labelled pixel has no row."""
        assert batch.labels is not None
        images = zip(self.logits(output, batch).split(1), batch.labels.split(1), strict=True)
        margins = np.stack([self.margins(self.count(*image)) for image in images])
        return torch.from_numpy(margins[margins.any((1, 2))])

    def score_of(self, rows: Rows) -> float:
        hits, labelled, predicted = (total := rows.sum(0))[:, total[1] > 0]
        return float(np.mean(hits / (labelled + predicted - hits)))

    def trivial_score(self) -> float:
        return float(np.count_nonzero(self.margins()[1]) == 1)

    def details(self) -> dict[str, Any]:
        return {"miou": self.score, "pixel_accuracy": self.accuracy}
