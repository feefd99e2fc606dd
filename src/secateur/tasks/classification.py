"""One class for each sample, from (N, C) logits, or from one logit for two classes."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.datasets import DatasetSummary
from secateur.tasks.base import Side
from secateur.tasks.class_scores import ClassScores
from secateur.tasks.confusion import ConfusionMatrix
from secateur.tasks.heads import final_activation, returns_features, vector_width
from secateur.tasks.metric import Mean, Metric, Rows
from secateur.tasks.ranking import Auroc

_MOST_RANKED_CLASSES = 100  # AUROC keeps every probability


class Classification(ClassScores):
    matches_features = learnt_by_heart = True
    decisions: ClassVar[tuple[str, ...]] = ("argmax",)

    @classmethod
    def fits(cls, model: Model) -> bool:
        return (vector_width(model) or 0) > 1

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return not returns_features(model) and final_activation(model) != "sigmoid"

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        return not returns_features(model) or vector_width(model) == len(data.classes)

    def metric(self) -> Metric:
        return Accuracy(self.logits)

    def other_metrics(self) -> list[Metric]:
        ranked = [Auroc(self._one_against_rest)]
        few = self.card.class_count <= _MOST_RANKED_CLASSES
        return [Top5(self.logits), F1(self), BalancedAccuracy(self), *ranked * few]

    def label_free_metric(self) -> Metric:
        metric = self.metric()
        metric.name = "agreement"
        return metric

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        classes = self.class_changes(before, after, "recall")
        return super().previews(before, after, split) | {"classes": classes}

    def _one_against_rest(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        odds = self.scores(output).double().log_softmax(1)
        return odds, batch.labels[:, None] == torch.arange(odds.shape[1], device=odds.device)


class Binary(Classification):
    """Decided by the logit's sign. The second class is the positive one."""

    decisions = ("threshold",)

    @classmethod
    def fits(cls, model: Model) -> bool:
        return vector_width(model) == 1

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return True

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        return len(data.classes) <= 2

    def other_metrics(self) -> list[Metric]:
        return [Auroc(self._one_against_rest), F1(self), BalancedAccuracy(self)]


class Top5(Mean):
    name = "top5"

    def __init__(self, logits: Callable[[Any, Batch], Tensor]) -> None:
        super().__init__()
        self._logits = logits

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        logits = self._logits(output, batch)
        assert batch.labels is not None
        return (logits.topk(min(5, logits.shape[1])).indices == batch.labels[:, None]).any(1)

    def details(self) -> dict[str, Any]:
        return {"top5": self.score}


class _ByClass(Metric):
    def __init__(self, task: Classification) -> None:
        super().__init__()
        self._task = task

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        return torch.stack([batch.labels, self._task.decide(output)], 1)

    def margins(self, rows: Rows) -> tuple[Rows, ...]:
        """For each class its hits, its labels and its predictions."""
        labels, said = rows.T
        return tuple(
            np.bincount(x, minlength=max(2, rows.max() + 1))
            for x in (labels[labels == said], labels, said)
        )


class F1(_ByClass):
    """The positive class's for one logit, and otherwise the mean over the classes that occur."""

    name = "f1"

    def score_of(self, rows: Rows) -> float:
        hits, labelled, said = self.margins(rows)
        counted = [1] if self._task.card.num_classes == 1 else labelled + said > 0
        return float(np.mean(2 * hits[counted] / (labelled + said)[counted].clip(min=1)))


class BalancedAccuracy(_ByClass):
    name = "balanced_accuracy"

    def score_of(self, rows: Rows) -> float:
        hits, labelled, _ = self.margins(rows)
        return float(np.mean(hits[labelled > 0] / labelled[labelled > 0]))

    def chance(self) -> float | None:
        classes = len(np.unique(self.rows[:, 0]))
        return 1 / classes + self.counted**-0.5 if classes > 1 else None


class Accuracy(ConfusionMatrix):
    name = "top1"

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """Whether each sample is right."""
        logits = self.logits(output, batch)
        assert batch.labels is not None
        self.count(logits, batch.labels)
        return logits.argmax(1) == batch.labels

    def score_of(self, rows: Rows) -> float:
        return float(rows.mean())

    def trivial_score(self) -> float:
        return float(self.margins()[1].max() / self.counted)

    def chance(self) -> float | None:
        """That of always naming the commonest class."""
        return commonest if (commonest := self.trivial_score()) < 1 else None

    def details(self) -> dict[str, Any]:
        return {"top1": self.score}

    def interval(self) -> tuple[float, float]:
        """Wilson's."""
        share, spread = self.score, _z(0.95) ** 2 / self.counted
        centre = share + spread / 2
        half = math.sqrt(spread * (share * (1 - share) + spread / 4))
        low, high = (centre - half) / (1 + spread), (centre + half) / (1 + spread)
        return (0.0 if share == 0 else low), (1.0 if share == 1 else high)

    def drop_interval(self, after: Self, confidence: float) -> tuple[float, float]:
        return paired_interval(self.rows, after.rows, confidence)


def paired_interval(before: Rows, after: Rows, confidence: float) -> tuple[float, float]:
    """Agresti and Min's (2005), which keeps some width even where no answer has changed."""
    samples = len(before) + 2
    lost, gained = np.sum(before > after) + 0.5, np.sum(before < after) + 0.5
    half = _z(confidence) * np.sqrt(lost + gained - (lost - gained) ** 2 / samples) / samples
    drop = (lost - gained) / samples
    return max(-1.0, drop - half), min(1.0, drop + half)


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
