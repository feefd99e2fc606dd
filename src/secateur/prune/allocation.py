"""Greedy budget allocation: repeatedly remove the units with the least loss per cost saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from secateur.channels.analysis import Channels, Units
from secateur.channels.costs import Cost, Counts
from secateur.channels.scope import Bounds

Losses = NDArray[np.float64]

_MOVE_DIVISOR = 32  # a move removes 1/32 of a group's remaining units


class Importance(Protocol):
    """An importance criterion: the estimated loss from removing each unit."""

    losses: Losses

    def remove(self, units: NDArray[np.int64]) -> NDArray[np.int64]:
        """Remove `units`, and return the units whose losses changed."""


@dataclass
class FixedScores:
    """Scores that do not depend on what else is removed."""

    losses: Losses

    def remove(self, units: NDArray[np.int64]) -> NDArray[np.int64]:
        return units[:0]


@dataclass(frozen=True)
class Limit:
    cost: Cost
    most: float

    def excess(self, counts: Counts) -> float:
        return self.cost(counts) - self.most


class Allocation:
    """The units removed so far. Within a group, those that nothing reads go first."""

    def __init__(self, channels: Channels, bounds: Bounds, unread: Units) -> None:
        self.removed: Units = np.zeros(channels.count, bool)
        self.counts = bounds.full.copy()
        self.path: list[Counts] = []
        """The counts after each move."""
        self._groups, self._bounds, self._unread = channels.groups, bounds, unread
        self._group_of = np.zeros(channels.count, np.int64)
        for index, group in enumerate(channels.groups):
            self._group_of[group] = index

    def meets(self, limits: Sequence[Limit]) -> bool:
        return all(limit.excess(self.counts) <= 0 for limit in limits)

    def remove_unread(self, limits: Sequence[Limit] | None) -> None:
        """Remove unread units until the limits hold, or all of them where there are no limits."""
        free = FixedScores(np.zeros(len(self.removed)))
        for index, group in enumerate(self._groups):
            dead = int((self._unread[group] & ~self.removed[group]).sum(1).min()) * len(group)
            least = max(self.counts[index] - dead, self._bounds.floor[index])
            while (size := self._move_size(index, 1)) and self.counts[index] - size >= least:
                if limits is not None and self.meets(limits):
                    return
                self._take(index, self._cheapest(index, size, free))

    def remove_cheapest(
        self, scorer: Importance, limits: Sequence[Limit], progress: Callable[[float], None]
    ) -> None:
        """Remove units until the limits hold. They must hold at the bounds' floor."""
        scorer.remove(np.flatnonzero(self.removed))
        moves = np.array([self._next_move(index, scorer) for index in range(len(self._groups))])
        start = None
        while (worth := self._savings(limits, moves[:, 0])) is not None:
            saved, needed, excess = worth
            start = start or excess
            progress(1 - excess / start)
            ratios = np.divide(moves[:, 1], saved, out=np.full(len(saved), np.inf), where=saved > 0)
            index = int(ratios.argmin())
            size = self._move_size(index, int(min(moves[index, 0], needed[index])))
            assert size, "the limits do not hold at the floor"
            units = self._cheapest(index, size, scorer)
            self._take(index, units)
            for stale in {index, *self._group_of[scorer.remove(units)]}:
                moves[stale] = self._next_move(stale, scorer)

    def remove_tied(self, scorer: Importance, limits: Sequence[Limit]) -> None:
        """As `remove_cheapest`, where the bounds let groups shrink only together."""
        while (moves := self._tied_moves()) and (worth := self._savings(limits, np.sum(moves, 0))):
            losses = [
                sum(scorer.losses[units].sum() for units in self._units_of(move, scorer).values())
                for move in moves
            ]
            saved = [max(worth[0][move > 0].sum(), 1e-30) for move in moves]
            cheapest, stops = moves[np.divide(losses, saved).argmin()], len(self.path)
            for index, units in self._units_of(cheapest, scorer).items():
                self._take(index, units)
                scorer.remove(units)
            del self.path[stops:-1]  # the runtime can load none of those between

    def remove_to_floor(self, scorer: Importance, progress: Callable[[float], None]) -> None:
        """Remove each group's cheapest units, a few at a time, until it is at the bounds' floor."""
        scorer.remove(np.flatnonzero(self.removed))
        for index in range(len(self._groups)):
            while size := self._move_size(index, max(1, self.counts[index] // _MOVE_DIVISOR)):
                self._take(index, units := self._cheapest(index, size, scorer))
                scorer.remove(units)
            progress((index + 1) / len(self._groups))

    def _savings(
        self, limits: Sequence[Limit], sizes: NDArray[np.float64]
    ) -> tuple[Losses, Losses, float] | None:
        """Each move's useful saving, each group's units needed to fit, and the total excess."""
        saved, needed, left = np.zeros(len(sizes)), np.zeros(len(sizes)), 0.0
        for limit in limits:
            if (excess := limit.excess(self.counts)) > 0:
                savings = limit.cost.savings(self.counts)
                # Savings beyond the excess do not count, so the last moves are fine ones.
                saved += np.minimum(savings * sizes, excess) / limit.cost.dense
                needed = np.maximum(needed, np.ceil(excess / np.maximum(savings, 1e-30)))
                left += excess / limit.cost.dense
        return (saved, needed, left) if left else None

    def _next_move(self, index: int, scorer: Importance) -> tuple[float, float]:
        """The number of units in the group's next move, and their summed loss."""
        size = self._move_size(index, max(1, self.counts[index] // _MOVE_DIVISOR))
        return size, float(scorer.losses[self._cheapest(index, size, scorer)].sum())

    def _tied_moves(self) -> list[Counts]:
        """For each tie that can still shrink, what its next move takes from each group."""
        return [
            tie * max(1, self.counts[tie.argmax()] // tie.max() // _MOVE_DIVISOR)
            for tie in self._bounds.ties or ()
            if (self.counts - tie >= self._bounds.floor).all()
        ]

    def _units_of(self, move: Counts, scorer: Importance) -> dict[int, NDArray[np.int64]]:
        return {i: self._cheapest(i, size, scorer) for i, size in enumerate(move.tolist()) if size}

    def _move_size(self, index: int, wanted: int) -> int:
        """Round `wanted` up to reach an allowed width, but never go below the group's floor."""
        count, step = self.counts[index], self._bounds.step[index]
        return int(count - max((count - wanted) // step * step, self._bounds.floor[index]))

    def _cheapest(self, index: int, size: int, scorer: Importance) -> NDArray[np.int64]:
        group = self._groups[index]
        alive = group[~self.removed[group]].reshape(len(group), -1)
        order = np.lexsort((scorer.losses[alive], ~self._unread[alive]), axis=1)
        return np.take_along_axis(alive, order[:, : size // len(group)], axis=1).ravel()

    def _take(self, index: int, units: NDArray[np.int64]) -> None:
        self.removed[units] = True
        self.counts[index] -= len(units)
        self.path.append(self.counts.copy())


def with_scarcity(channels: Channels, losses: Losses) -> Losses:
    """Divide each fixed score by the share of its group still left, so that no layer collapses."""
    scaled = losses.copy()
    for group in channels.groups:
        rank = losses[group].argsort(axis=1, kind="stable").argsort(axis=1)
        scaled[group] *= group.shape[1] / (group.shape[1] - rank)
    return scaled
