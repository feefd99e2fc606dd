"""One allocation across the kinds of cut.

Each kind is nearly free at first and then steep. A few trials give its curve: for each level, the
share of each cost that it leaves and the divergence that it causes. Across kinds, shares are taken
to multiply and divergences to add, which makes the best mix a multiple-choice knapsack problem.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Shares = Mapping[str, float]
"""By unit, such as `macs` or `latency`: the fraction that is left."""

_STEEPNESS = 2.0  # away from the trials, divergence goes with this power of a cut's depth
_MOST_LEVELS = 320
_BUCKET = 0.004  # plans whose log shares are this close compete for one place


@dataclass(frozen=True)
class Trial:
    shares: Shares
    divergence: float


@dataclass
class Curve:
    """A level is the share of the cost that a cut leaves by its own estimate."""

    levels: Sequence[float]
    """Those on offer, the mildest first."""
    trials: dict[float, Trial] = field(default_factory=dict)

    def log_shares(self, unit: str) -> Floats:
        """For each level: between the trials by interpolation, and beyond them in proportion."""
        depths, tried = _depths(self.levels), sorted(self.trials, reverse=True)
        known = _depths(tried)
        logs = np.log([max(self.trials[level].shares[unit], 1e-9) for level in tried])
        return np.interp(depths, [0, *known], [0, *logs]) * np.maximum(1, depths / known[-1])

    def divergences(self) -> Floats:
        """For each level. A deeper cut is never taken to do less harm."""
        depths, tried = np.log(_depths(self.levels)), sorted(self.trials, reverse=True)
        known = np.log(_depths(tried))
        logs = np.log([max(self.trials[level].divergence, 1e-12) for level in tried])
        beyond = depths - depths.clip(known[0], known[-1])
        return np.maximum.accumulate(np.exp(np.interp(depths, known, logs) + _STEEPNESS * beyond))


@dataclass(frozen=True)
class Plan:
    levels: Mapping[str, float]
    """By kind, of those that it uses."""
    shares: Shares
    divergence: float
    """Like the shares, a prediction."""

    def excess(self, limits: Shares) -> float:
        """Its largest share, as a multiple of that share's limit."""
        return max(self.shares[unit] / limit for unit, limit in limits.items())


class Allocation:
    """The mixes of some curves: of those that cost about the same, the one of least divergence."""

    def __init__(self, curves: Mapping[str, Curve], units: Sequence[str]) -> None:
        self._curves, self._units = curves, units
        self._choices = np.zeros((1, 0), np.int64)  # (plans, kinds): 0, or a level's place from 1
        self._logs, self._divergences = np.zeros((1, len(units))), np.zeros(1)
        for curve in curves.values():
            self._add(curve)

    def within(self, limits: Shares) -> Plan:
        """The plan of least divergence within the limits, or else the nearest to them."""
        excess = (self._logs - np.log([limits[unit] for unit in self._units])).max(1)
        return self._plan(np.lexsort((self._divergences, excess.clip(min=0)))[0])

    def cheapest(self, divergence: float) -> Plan:
        """The plan that costs least in the first unit, with at most so much divergence."""
        return self._plan(np.where(self._divergences <= divergence, self._logs[:, 0], 1).argmin())

    def _add(self, curve: Curve) -> None:
        logs = np.stack([np.append(0, curve.log_shares(unit)) for unit in self._units], axis=1)
        # Each further unit multiplies the plans, so it makes the search coarser.
        coarseness = len(self._units) ** 3
        offered = np.linspace(0, len(logs) - 1, min(len(logs), max(8, _MOST_LEVELS // coarseness)))
        plans, places = np.indices((len(self._logs), len(offered))).reshape(2, -1)
        levels = offered.round().astype(np.int64)[places]
        logs = self._logs[plans] + logs[levels]
        divergences = self._divergences[plans] + np.append(0, curve.divergences())[levels]
        order = divergences.argsort(kind="stable")
        buckets = np.floor(logs[order] / (_BUCKET * coarseness)).astype(np.int64)
        buckets -= buckets.min(0)
        keys = np.ravel_multi_index(tuple(buckets.T), buckets.max(0) + 1)
        best = order[np.unique(keys, return_index=True)[1]]
        self._choices = np.column_stack([self._choices[plans[best]], levels[best]])
        self._logs, self._divergences = logs[best], divergences[best]

    def _plan(self, row: np.intp) -> Plan:
        chosen = zip(self._curves.items(), self._choices[row], strict=True)
        return Plan(
            {kind: curve.levels[place - 1] for (kind, curve), place in chosen if place},
            dict(zip(self._units, np.exp(self._logs[row]).tolist(), strict=True)),
            float(self._divergences[row]),
        )


def _depths(levels: Sequence[float]) -> Floats:
    return -np.log(np.clip(levels, 1e-9, 1 - 1e-6))
