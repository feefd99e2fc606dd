"""Channel labels: one for each index of each axis, merged where indices must be cut together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Axis = NDArray[np.int64]
"""The label at each index of one axis of a tensor."""

_FREE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class _Fold:
    flat: Axis
    parts: Sequence[Axis]
    place: str


class Labels:
    """A union-find over labels, vectorised by axis. A label is pinned if it may never be cut."""

    def __init__(self) -> None:
        self.count = 0
        self._parent = np.empty(0, np.int64)
        self._pin = np.empty(0, np.int64)  # at each root, an index into `_reasons`, or _FREE
        self._written = np.empty(0, bool)  # at each root, whether it is some layer's output
        self._reasons: list[str] = []
        self._folds: list[_Fold] = []

    def new(self, size: int) -> Axis:
        start, self.count = self.count, self.count + size
        if self.count > (room := len(self._parent)):
            self._parent = np.append(self._parent, np.arange(room, 2 * self.count))
            self._pin = np.append(self._pin, np.full(2 * self.count - room, _FREE))
            self._written = np.append(self._written, np.zeros(2 * self.count - room, bool))
        return np.arange(start, self.count)

    def find(self, axis: Axis) -> Axis:
        """Each label's representative: the oldest label merged with it."""
        roots = self._parent[axis]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]
            roots = self._parent[roots]
        self._parent[axis] = roots
        return roots

    def tie(self, first: Axis, second: Axis) -> None:
        """Merge two axes index by index, so that they lose the same indices."""
        first, second = self.find(first), self.find(second)
        while (apart := first != second).any():
            old, young = np.minimum(first, second)[apart], np.maximum(first, second)[apart]
            self._parent[young] = old
            roots = self.find(young)
            np.minimum.at(self._pin, roots, self._pin[young])
            np.logical_or.at(self._written, roots, self._written[young])
            first, second = self.find(old), roots

    def tie_blocks(self, axis: Axis, blocks: int) -> None:
        """Merge the axis's equal blocks, so that they lose the same indices."""
        self.tie(axis, np.tile(axis[: len(axis) // blocks], blocks))

    def pin(self, axis: Axis, reason: str) -> None:
        """Forbid cutting these labels. The first reason given for a label is the one reported."""
        roots = self.find(axis)
        self._pin[roots] = np.minimum(self._pin[roots], len(self._reasons))
        self._reasons.append(reason)

    def free(self, axis: Axis) -> NDArray[np.bool_]:
        return self._pin[self.find(axis)] == _FREE

    def reason(self, label: int) -> str | None:
        pin = self._pin[self.find(np.array([label]))[0]]
        return None if pin == _FREE else self._reasons[pin]

    def mark_written(self, axis: Axis) -> None:
        self._written[self.find(axis)] = True

    def written(self, axis: Axis) -> NDArray[np.bool_]:
        return self._written[self.find(axis)]

    def fold(self, flat: Axis, parts: Sequence[Axis], place: str) -> None:
        """Record that `flat` is `parts` reshaped into one axis.

        Only one part can be cut, or the tensor would turn ragged. Which one shows only in later
        operators (heads, not the width of each), so the choice waits for `settle_folds`.
        """
        self._folds.append(_Fold(flat, parts, place))

    def settle_folds(self) -> None:
        """Choose each fold's cuttable part: forced choices first, then one guess at a time."""
        waiting = self._folds
        while waiting:
            undecided = [fold for fold in waiting if not self._settle_if_forced(fold)]
            if len(undecided) == len(waiting):
                fold = undecided.pop(0)
                self._settle(fold, max(reversed(fold.parts), key=self._preference))
            waiting = undecided
        self._folds = []

    def _preference(self, part: Axis) -> tuple[bool, bool, int]:
        """Sort key: prefer an axis that a layer writes, then a wholly free one, then a long one."""
        free = self.free(part)
        return bool((free & self.written(part)).any()), bool(free.all()), int(free.sum())

    def _settle_if_forced(self, fold: _Fold) -> bool:
        free = [part for part in fold.parts if self.free(part).any()]
        if len(free) > 1 and self.free(fold.flat).any():
            return False
        self._settle(fold, free[0] if free else max(fold.parts, key=len))
        return True

    def _settle(self, fold: _Fold, chosen: Axis) -> None:
        shape = [len(part) for part in fold.parts]
        place = next(index for index, part in enumerate(fold.parts) if part is chosen)
        for part in [*fold.parts[:place], *fold.parts[place + 1 :]]:
            self.pin(part, f"a reshape in {fold.place} is cut along another axis")
        spread = chosen.reshape([-1 if index == place else 1 for index in range(len(shape))])
        self.tie(fold.flat, np.broadcast_to(spread, shape).ravel())
