"""A score that keeps its samples, so that it has an interval and can be compared pair by pair."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from secateur.data.batch import Batch
from secateur.spec.models import Card

Rows = NDArray[Any]
"""Statistics with one row for each sample."""

_RESAMPLES = 1000


class Metric(ABC):
    """Higher is better. Intervals come from resampling whole samples, never pixels or tokens."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self._rows: list[Rows] = []

    @abstractmethod
    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """What `score_of` needs to know of each sample of a labelled batch."""

    @abstractmethod
    def score_of(self, rows: Rows) -> float: ...

    def add(self, output: Any, batch: Batch) -> None:
        self._rows.append(self.statistics(output, batch).cpu().numpy())

    @property
    def counted(self) -> int:
        """What has been scored. With nothing, there is no score."""
        return sum(map(len, self._rows))

    @property
    def rows(self) -> Rows:
        return np.concatenate(self._rows)

    @property
    def score(self) -> float:
        return self.score_of(self.rows)

    @property
    def loss(self) -> float | None:
        """The task's plain loss, where the metric keeps it."""
        return None

    def interval(self) -> tuple[float, float]:
        """The 95% interval of `score`."""
        rows = self.rows
        return _quantiles([self.score_of(rows[draw]) for draw in _draws(len(rows))], 0.95)

    def drop_interval(self, after: Self, confidence: float) -> tuple[float, float]:
        """The interval of this score less `after`'s, which saw the same samples in this order."""
        was, now = self.rows, after.rows
        drops = [self.score_of(was[draw]) - self.score_of(now[draw]) for draw in _draws(len(was))]
        return _quantiles(drops, confidence)

    def details(self) -> dict[str, Any]:
        """Further fields of `Measures`."""
        return {}

    def breakdown(self, card: Card) -> dict[str, Any]:
        """Further fields of `EvaluateResult`."""
        return {}

    def against_chance(self) -> tuple[float, float] | None:
        """A share that the model gets right, and the share that guessing would. None if unknown."""
        return None


def _draws(count: int) -> Rows:
    return np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))


def _quantiles(values: list[float], confidence: float) -> tuple[float, float]:
    low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
