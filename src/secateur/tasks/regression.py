"""One or several numbers for each sample."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.layouts.targets import number
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.tasks.base import Task
from secateur.tasks.heads import is_map, vector_width
from secateur.tasks.metric import Metric, Rows

Pairs = Callable[[Any, Batch], tuple[Tensor, Tensor]]
"""Gives predictions and targets, both (N, targets)."""


class Regression(Task):
    matches_features = True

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
        return super().divergence(ours, targets, batch)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.main(output)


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

    @property
    def loss(self) -> float:
        return float(np.square(np.diff(self.rows, axis=1)).mean())


class MeanAbsoluteError(_OfPairs):
    name = "mae"

    def score_of(self, rows: Rows) -> float:
        return float(np.abs(np.diff(rows, axis=1)).mean())

    def drop_of(self, before: float, after: float) -> float:
        return (after - before) / max(before, 1e-12)


class Spearman(_OfPairs):
    name = "spearman"

    def score_of(self, rows: Rows) -> float:
        ours, targets = (rankdata(rows, axis=0) - (len(rows) + 1) / 2).swapaxes(0, 1)
        spread = np.sqrt(np.square(ours).sum(0) * np.square(targets).sum(0))
        return float(np.mean((ours * targets).sum(0) / spread.clip(min=1e-30)))
