"""Optimal Brain Surgeon (Hassibi and Stork, 1993), but layer by layer and over whole units.

With P the inverse of a layer's H and Q a unit's columns, removing it costs tr(W_Qᵀ P_QQ⁻¹ W_Q).
Then W ← W - P_:Q P_QQ⁻¹ W_Q, and P becomes the matching Schur complement.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from secateur.channels.analysis import FIXED
from secateur.prune.importance.curvature import Curvature


class ObsImportance:
    """Scores each unit by combining the OBS losses of the blocks that read it.

    All readers of a residual stream lose the same signal. Their errors are correlated, so the
    square roots of their losses are added, and the sum is squared.
    """

    def __init__(self, blocks: Sequence[Curvature], count: int) -> None:
        self._amplitudes = np.zeros(count)
        self._blocks = [ObsBlock(block) for block in blocks]
        self._readers: dict[int, list[int]] = defaultdict(list)
        for index, block in enumerate(self._blocks):
            self._amplitudes[block.units] += np.sqrt(block.losses)
            for unit in block.units.tolist():
                self._readers[unit].append(index)
        self.losses = self._amplitudes**2

    def remove(self, units: NDArray[np.int64]) -> NDArray[np.int64]:
        changed = [units]
        for index in sorted({index for unit in units.tolist() for index in self._readers[unit]}):
            block = self._blocks[index]
            self._amplitudes[block.units] -= np.sqrt(block.losses)
            block.remove(units)
            self._amplitudes[block.units] += np.sqrt(block.losses)
            changed.append(block.units)
        stale = np.concatenate(changed)
        self.losses[stale] = self._amplitudes[stale] ** 2
        return stale


class ObsBlock:
    """The weights and inverse Hessian of one block, updated after each removal."""

    def __init__(self, block: Curvature) -> None:
        self._inverse, self._weights = block.inverse.clone(), block.weights.clone()
        self._column_units = block.units.copy()
        self._score()

    def remove(self, units: NDArray[np.int64]) -> None:
        gone = np.flatnonzero(np.isin(self._column_units, units))
        self._column_units[gone] = FIXED
        q = torch.from_numpy(gone).to(self._inverse.device)
        rows = self._inverse[q]  # (Q, columns)
        shift = torch.linalg.solve(rows[:, q], rows).T  # (columns, Q)
        self._weights.addmm_(shift, self._weights[q], alpha=-1)
        self._inverse.addmm_(shift, rows, alpha=-1)
        self._score()

    def _score(self) -> None:
        order = np.argsort(self._column_units, kind="stable")
        order = order[self._column_units[order] != FIXED]
        self.units, sizes = np.unique(self._column_units[order], return_counts=True)
        self.losses = np.zeros(len(sizes))
        for size in np.unique(sizes):  # units with as many columns are solved together
            columns = order[np.repeat(sizes == size, sizes)].reshape(-1, size)
            q = torch.from_numpy(columns).to(self._inverse.device)
            weights = self._weights[q]  # (units, Q, rank)
            solved = torch.linalg.solve(
                self._inverse[q[:, :, None], q[:, None]], weights @ weights.mT
            )
            self.losses[sizes == size] = solved.diagonal(0, 1, 2).sum(1).clamp(min=0).cpu().numpy()
