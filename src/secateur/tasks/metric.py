"""A score that keeps its samples, so that it has an interval and can be compared pair by pair."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from secateur.data.batch import Batch
from secateur.spec.metrics import metric_info
from secateur.spec.models import Card

Rows = NDArray[Any]
"""Statistics with one row for each sample."""

_RESAMPLES, _FEWER_RESAMPLES = 1000, 200
_LARGE = 50_000  # statistics, beyond which the fewer must do
_NO_SKILL = 0.01  # of a score that is a share


class Metric(ABC):
    """Intervals come from resampling whole samples, never pixels or tokens."""

    name: str
    needs_labels: ClassVar[bool] = True
    """False where the labels that it is given are always a reference model's answers."""
    is_agreement: ClassVar[bool] = True
    """Whether those answers are then its truth, as they are unless it has judgements of its own."""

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

    def drop(self, after: Self) -> float:
        """What a model that saw the same samples has lost, in the units of `max_drop`."""
        # Rounded, or a drop of exactly 5 samples in 500 could exceed 0.01.
        return round(self.drop_of(self.score, after.score), 12)

    def drop_of(self, before: float, after: float) -> float:
        return before - after

    def interval(self) -> tuple[float, float]:
        """The 95% interval of `score`."""
        return _quantiles(self._resampled, 0.95)

    def drop_interval(self, after: Self, confidence: float) -> tuple[float, float]:
        return _quantiles([*map(self.drop_of, self._resampled, after._resampled)], confidence)

    @cached_property
    def _resampled(self) -> list[float]:
        """The score of each resample. Two models that saw the same samples get the same ones."""
        rows = self.rows
        return [self.score_of(rows[draw]) for draw in self._draws(rows)]

    def trivial_score(self) -> float:
        """The score of a model that gives every sample the same answer, where that can be high."""
        return 0.0

    def chance(self) -> float | None:
        """The best score that is to be expected with no skill. None if unknown."""
        return None

    @property
    def at_chance(self) -> bool:
        """Whether the score is so poor that ruining the model need not lower it."""
        info, chance = metric_info(self.name), self.chance()
        if chance is None:
            return info.share and self.score <= _NO_SKILL
        return self.score >= chance if info.lower_is_better else self.score <= chance

    def details(self) -> dict[str, Any]:
        """Further fields of `Measures`."""
        return {}

    def breakdown(self, card: Card) -> dict[str, Any]:
        """Further fields of `EvaluateResult`."""
        return {}

    def against_chance(self) -> tuple[float, float] | None:
        """The mean recall and that of guessing, for an early look at a few samples."""
        return None

    def _draws(self, rows: Rows) -> Iterator[Rows]:
        random = np.random.default_rng(0)
        for _ in range(_RESAMPLES if rows.size < _LARGE else _FEWER_RESAMPLES):
            yield random.integers(len(rows), size=len(rows))


class Mean(Metric):
    """The mean of one number for each sample."""

    def score_of(self, rows: Rows) -> float:
        return float(rows.mean(dtype=np.float64))


def _quantiles(values: list[float], confidence: float) -> tuple[float, float]:
    # A resample can lack what a score needs, such as a positive.
    low, high = np.quantile(
        [*filter(np.isfinite, values)] or [np.nan], [(1 - confidence) / 2, (1 + confidence) / 2]
    )
    return float(low), float(high)
