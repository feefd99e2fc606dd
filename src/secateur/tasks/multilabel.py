"""Several independent labels for each sample, from one logit for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.samples import IGNORE
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.previews import ClassChange
from secateur.spec.training import Distill, Training
from secateur.tasks.base import Side, Task
from secateur.tasks.class_scores import (
    PROBE_TEMPERATURE,
    class_columns,
    from_logits,
    given_class_weights,
    to_logits,
    worst_first,
)
from secateur.tasks.confusion import class_name
from secateur.tasks.heads import final_activation, vector_width
from secateur.tasks.metric import Metric
from secateur.tasks.ranking import Auroc, MacroMean, average_precision, f1


@dataclass(frozen=True)
class Multilabel(Task):
    """Binary cross-entropy and Bernoulli KL, both as means over the labels."""

    temperature: float = 1.0
    label_smoothing: float = 0.0
    class_weights: Tensor | None = None

    matches_features = learnt_by_heart = True
    decisions = ("threshold",)

    @classmethod
    def fits(cls, model: Model) -> bool:
        return vector_width(model) is not None

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return final_activation(model) == "sigmoid"

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        return data.task != "classification" or len(data.classes) <= (vector_width(model) or 0)

    def count_classes(self, model: Model) -> int | None:
        return vector_width(model)

    def scores(self, output: Any) -> Tensor:
        logits = to_logits(self.main(output), self.card)
        return logits.reshape(len(logits), -1)

    def metric(self) -> Metric:
        return MacroMean("map", average_precision, self._columns)

    def other_metrics(self) -> list[Metric]:
        return [self.label_free_metric(), Auroc(self._columns)]

    def label_free_metric(self) -> Metric:
        """F1, since most labels are off and saying no to all would agree on nearly every one."""
        return MacroMean("f1", f1, self._columns)

    def for_training(self, step: Training, split: Split | None) -> Self:
        return replace(
            self,
            temperature=(step.temperature or 1.0) if isinstance(step, Distill) else 1.0,
            label_smoothing=step.label_smoothing,
            class_weights=given_class_weights(step, self.card),
        )

    def loss(self, output: Any, batch: Batch) -> Tensor:
        logits = self.scores(output)
        truths = self._truths(batch, logits)
        smooth = truths.clamp(min=0) * (1 - self.label_smoothing) + self.label_smoothing / 2
        weights = None if self.class_weights is None else self.class_weights.to(logits.device)
        losses = functional.binary_cross_entropy_with_logits(
            logits, smooth, weights, reduction="none"
        )
        return losses.where(truths != IGNORE, 0).mean(1)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        ours, theirs = (self.scores(each) / self.temperature for each in (output, reference))
        cross, own = (
            functional.binary_cross_entropy_with_logits(logits, theirs.sigmoid(), reduction="none")
            for logits in (ours, theirs)
        )
        return (cross - own).mean(1) * self.temperature**2

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """Over the labels that a sample is expected to have, and not over all of them."""
        odds, flipped = (
            self.scores(reference).sigmoid(),
            self.decide(output) != self.decide(reference),
        )
        return ((2 * odds - 1).abs() * flipped).sum(1) / odds.sum(1).clamp(min=1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        if not is_main:
            return super().shape_noise(noise, output, batch, is_main)
        odds = (output / PROBE_TEMPERATURE).sigmoid()
        return noise * (odds * (1 - odds) / output.shape[1]).sqrt()

    def decide(self, output: Any) -> Tensor:
        return self.scores(output) > 0

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        super().align_teacher(teacher)
        columns, theirs = class_columns(teacher, self.card), replace(self, card=teacher)
        return lambda output: from_logits(theirs.scores(output)[:, columns], self.card)

    def describe(self, answer: Tensor) -> str:
        on = [int(answer)] if answer.ndim == 0 else (answer > 0.5).nonzero()[:, 0].tolist()
        return ", ".join(class_name(self.card, index) for index in on) or "none"

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        previews = super().previews(before, after, split)
        was, now = (side.evaluation.metrics.get("map") for side in (before, after))
        if not (isinstance(was, MacroMean) and isinstance(now, MacroMean)):
            return previews
        support = (was.rows[:, 1] > 0).sum(0)
        scores = np.stack([metric.by_column(metric.rows) for metric in (was, now)], 1)
        changes = [
            ClassChange(
                name=class_name(self.card, i),
                support=support[i],
                before=scores[i, 0],
                after=scores[i, 1],
            )
            for i in np.flatnonzero(support).tolist()
        ]
        return previews | {"classes": worst_first(changes), "class_score": "Average precision"}

    def _truths(self, batch: Batch, logits: Tensor) -> Tensor:
        """(N, C), with `IGNORE` for a label that the dataset does not have."""
        labels = batch.labels
        assert labels is not None
        if labels.ndim == 1 and not labels.is_floating_point():
            return functional.one_hot(labels, logits.shape[1]).float()
        if labels[0].numel() != logits.shape[1]:
            raise MismatchError(
                f"the model has {logits.shape[1]} outputs, and a sample has {labels[0].numel()} "
                "labels; give a 0 or a 1 for each output"
            )
        return labels.reshape_as(logits).float()

    def _columns(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        truths = self._truths(batch, logits := self.scores(output))
        return logits.where(truths != IGNORE, -torch.inf), truths > 0.5
