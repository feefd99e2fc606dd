"""One or several numbers for each sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.data.tables.numbers import number
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.training import Distill, Training
from secateur.tasks.base import MOST_COLUMNS, Task
from secateur.tasks.heads import is_map, vector_width
from secateur.tasks.metric import Metric, Rows
from secateur.tasks.ranking import Auroc

Pairs = Callable[[Any, Batch], tuple[Tensor, Tensor]]
"""Gives predictions and targets, both (N, targets)."""

_FEWEST_FOR_VARIANCE = 8  # samples


@dataclass(frozen=True)
class Regression(Task):
    """Each column counts on its own scale."""

    keeps_scale: bool = False
    """Whether a teacher fixes the outputs' scale, so that labels on another give only an order."""

    matches_features = learnt_by_heart = True

    @classmethod
    def fits(cls, model: Model) -> bool:
        few_values = vector_width(model) is not None or not is_map(model)
        return model.output_shape[:1] == (SHAPE_BATCH,) and few_values

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return False  # its outputs look like any others

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        numbers = all(number(name) is not None for name in data.classes)
        return not data.classes or (numbers and vector_width(model) == 1)

    def metric(self) -> Metric:
        return R2(self.pairs)

    def other_metrics(self) -> list[Metric]:
        return [MeanAbsoluteError(self.pairs), Spearman(self.pairs)]

    def metrics_for(self, split: Split) -> list[Metric]:
        """Labels of 0 and 1, as a reranker's are, say only which samples should score higher."""
        usual = super().metrics_for(split)
        return [Auroc(self._relevance), *usual] if are_flags(split) else usual

    def for_training(self, step: Training, split: Split | None) -> Self:
        return replace(self, keeps_scale=isinstance(step, Distill) and step.teacher_weight != 0)

    def scales(self, output: Tensor, real: Tensor) -> Tensor:
        """Each column's variance, as R² has it; of a few samples, its mean square."""
        if output.ndim != 2 or output.shape[1] > MOST_COLUMNS:
            return super().scales(output, real)
        squares = output.square().mean(0)
        spread = output.var(0) if len(output) >= _FEWEST_FOR_VARIANCE else squares
        # A column that is constant, or mostly zero, is small by chance.
        own = torch.where(spread > 1e-10 * squares, spread, squares)
        return own.where(2 * output.count_nonzero(0) > len(output), squares.mean()) + 1e-24

    def pairs(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        ours, targets = (
            x.reshape(len(batch), -1).float() for x in (self.main(output), batch.labels)
        )
        if ours.shape != targets.shape:
            raise MismatchError(
                f"the model gives {ours.shape[1]} number(s) for a sample, and its label has "
                f"{targets.shape[1]}; give one target for each output, or state the model's `task`"
            )
        return ours, targets

    def loss(self, output: Any, batch: Batch) -> Tensor:
        """Squared error, on the scale that the divergence has, so that the two can be weighed."""
        ours, targets = self.pairs(output, batch)
        if self.keeps_scale:
            targets = _on_scale_of(ours.detach(), targets)
        return super().divergence(ours, targets, batch)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.main(output)

    def _relevance(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        ours, targets = self.pairs(output, batch)
        return ours, targets > 0


def are_flags(split: Split) -> bool:
    samples = split.samples
    values = samples.targets if split.outputs is None or samples.labels is None else split.outputs
    return split.labelled and values is not None and set(np.unique(values)) == {0, 1}


def _on_scale_of(outputs: Tensor, targets: Tensor) -> Tensor:
    """The targets, with the outputs' mean and deviation in each column where R² is below 0."""
    (theirs, centre), (ours, mean) = (
        torch.std_mean(x, 0, correction=0) for x in (targets, outputs)
    )
    moved = mean + (targets - centre) * ours / (theirs + 1e-12)
    return torch.where((outputs - targets).square().mean(0) > theirs.square(), moved, targets)


class _OfPairs(Metric):
    def __init__(self, pairs: Pairs) -> None:
        super().__init__()
        self._pairs = pairs

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 2, targets): predictions and targets."""
        return torch.stack(self._pairs(output, batch), 1).double()


class R2(_OfPairs):
    """The mean over the targets, so that each counts alike whatever its scale."""

    name = "r2"

    def score_of(self, rows: Rows) -> float:
        ours, targets = rows.swapaxes(0, 1)
        errors, spread = np.square(ours - targets).mean(0), targets.var(0)
        return float(
            np.mean(1 - np.divide(errors, spread, out=1.0 * (errors != 0), where=spread > 0))
        )

    def chance(self) -> float:
        return 0.0

    @property
    def loss(self) -> float:
        return float(np.square(np.diff(self.rows, axis=1)).mean())


class MeanAbsoluteError(_OfPairs):
    name = "mae"

    def score_of(self, rows: Rows) -> float:
        return float(np.abs(np.diff(rows, axis=1)).mean())

    def chance(self) -> float:
        targets = self.rows[:, 1]
        return float(np.abs(targets - np.median(targets, 0)).mean())

    def drop_of(self, before: float, after: float) -> float:
        return (after - before) / max(before, 1e-12)


class Spearman(_OfPairs):
    name = "spearman"

    def score_of(self, rows: Rows) -> float:
        ours, targets = (rankdata(rows, axis=0) - (len(rows) + 1) / 2).swapaxes(0, 1)
        spread = np.sqrt(np.square(ours).sum(0) * np.square(targets).sum(0))
        return float(np.mean((ours * targets).sum(0) / spread.clip(min=1e-30)))

    def chance(self) -> float:
        """Two standard errors."""
        return 2 / max(len(self.rows), 1) ** 0.5
