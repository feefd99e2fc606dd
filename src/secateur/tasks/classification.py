"""One class for each sample, from (N, C) logits."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.feed import Split
from secateur.data.pictures import THUMBNAIL, picture, pixels
from secateur.model.graph import main_output
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.previews import ChangedAnswer
from secateur.tasks.base import Side
from secateur.tasks.class_scores import ClassScores
from secateur.tasks.confusion import ConfusionMatrix, class_name
from secateur.tasks.metric import Metric, Rows

_SHOWN_CHANGES = 16


class Classification(ClassScores):
    matches_features = True

    @classmethod
    def fits(cls, model: Model) -> bool:
        return len(model.output_shape) == 2 and model.output_shape[0] == SHAPE_BATCH

    def metric(self) -> Metric:
        return Accuracy()

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        changes = self._changed_answers(before, after, split) if split.has_images else ()
        return {"classes": self.class_changes(before, after, "recall"), "changes": tuple(changes)}

    def _changed_answers(self, before: Side, after: Side, split: Split) -> Iterator[ChangedAnswer]:
        """A random few, so that those made right and those made wrong keep their shares."""
        was, now = before.evaluation.answers, after.evaluation.answers
        assert was is not None and now is not None
        changed = (was != now).nonzero()[:, 0]
        order = torch.randperm(len(changed), generator=torch.Generator().manual_seed(0))
        if not len(chosen := changed[order[:_SHOWN_CHANGES]]):
            return
        batch, card = split.take(chosen), self.card
        for row, image in enumerate(pixels(batch.images, card)):
            yield ChangedAnswer(
                picture=picture(image, THUMBNAIL),
                label=None if batch.labels is None else class_name(card, int(batch.labels[row])),
                before=class_name(card, int(was[chosen[row]])),
                after=class_name(card, int(now[chosen[row]])),
            )


class Accuracy(ConfusionMatrix):
    name = "top1"

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 2): whether the label is the first answer, and whether it is among the first five."""
        logits, labels = main_output(output), batch.labels
        assert labels is not None
        self.count(logits, labels)
        best = logits.topk(min(5, self.classes)).indices
        return torch.stack([logits.argmax(1) == labels, (best == labels[:, None]).any(1)], 1)

    def score_of(self, rows: Rows) -> float:
        return float(rows[:, 0].mean())

    def details(self) -> dict[str, Any]:
        return {"top1": self.score, "top5": float(self.rows[:, 1].mean())}

    def interval(self) -> tuple[float, float]:
        """Wilson's."""
        share, spread = self.score, _z(0.95) ** 2 / self.counted
        centre = share + spread / 2
        half = math.sqrt(spread * (share * (1 - share) + spread / 4))
        low, high = (centre - half) / (1 + spread), (centre + half) / (1 + spread)
        return (0.0 if share == 0 else low), (1.0 if share == 1 else high)

    def drop_interval(self, after: Self, confidence: float) -> tuple[float, float]:
        return paired_interval(self.rows[:, 0], after.rows[:, 0], confidence)


def paired_interval(before: Rows, after: Rows, confidence: float) -> tuple[float, float]:
    """Agresti and Min's (2005), which keeps some width even where no answer has changed."""
    samples = len(before) + 2
    lost, gained = np.sum(before > after) + 0.5, np.sum(before < after) + 0.5
    half = _z(confidence) * np.sqrt(lost + gained - (lost - gained) ** 2 / samples) / samples
    drop = (lost - gained) / samples
    return max(-1.0, drop - half), min(1.0, drop + half)


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
