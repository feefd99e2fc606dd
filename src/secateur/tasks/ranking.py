"""Scores of yes-or-no decisions, column by column, and their macro means."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.tasks.metric import Metric, Rows

Score = Callable[[Rows, Rows], Rows]
"""From (N, C) margins, which say yes above 0, and (N, C) truths to a score for each column."""
Columns = Callable[[Any, Batch], tuple[Tensor, Tensor]]
"""Gives those margins and truths for a batch."""


def f1(margins: Rows, truths: Rows) -> Rows:
    said = margins > 0
    return 2 * (said & truths).sum(0) / (said.sum(0) + truths.sum(0))


def auroc(margins: Rows, truths: Rows) -> Rows:
    """The Mann-Whitney statistic."""
    positives = truths.sum(0)
    midranks = (_below(margins) + len(truths) - _below(-margins) + 1) / 2
    ranks = (midranks * truths).sum(0)
    return (ranks - positives * (positives + 1) / 2) / (positives * (len(truths) - positives))


def average_precision(margins: Rows, truths: Rows) -> Rows:
    """The mean, over the positives, of the precision at each one's margin. Not interpolated."""
    at_least = len(truths) - _below(margins)
    relevant = len(truths) - _below(np.where(truths, margins, -np.inf))
    return (relevant / at_least * truths).sum(0) / truths.sum(0)


def _below(values: Rows) -> Rows:
    """How many values of its column are less than each."""
    columns = torch.from_numpy(np.ascontiguousarray(values.T))
    return torch.searchsorted(columns.sort().values, columns).numpy().T


class MacroMean(Metric):
    """The mean of a score over the columns for which it is defined."""

    def __init__(self, name: str, score: Score, columns: Columns) -> None:
        super().__init__()
        self.name, self._score, self._columns = name, score, columns

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 2, C): margins and truths."""
        margins, truths = self._columns(output, batch)
        return torch.stack([margins, truths.to(margins.dtype)], 1)

    def by_column(self, rows: Rows) -> Rows:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._score(rows[:, 0], rows[:, 1] > 0)

    def score_of(self, rows: Rows) -> float:
        scores = self.by_column(rows)
        return float(scores[np.isfinite(scores)].mean()) if np.isfinite(scores).any() else np.nan

    def trivial_score(self) -> float:
        """Of saying yes to all that is ever true."""
        rows = self.rows.copy()
        rows[:, 0] = rows[:, 1].max(0)
        return float(np.nan_to_num(self.score_of(rows), nan=1))

    def chance(self) -> float | None:
        return trivial if (trivial := self.trivial_score()) < 1 else None


class Auroc(MacroMean):
    def __init__(self, columns: Columns) -> None:
        super().__init__("auroc", auroc, columns)

    def chance(self) -> float:
        """A half, and about two standard errors."""
        return 0.5 + 0.6 / self.counted**0.5
