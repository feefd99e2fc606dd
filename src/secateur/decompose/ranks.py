"""Greedy rank selection: repeatedly take the change with the least loss per cost saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.cost.fitting import CostModel, Floats
from secateur.cost.work import USUAL_RATES
from secateur.decompose.forms import FactorableLayer

Choice = NDArray[np.int64]
"""For each layer, the row of `RankOptions` that it takes."""

_GRID = 48  # the most ranks that are considered on one axis

_FREE = dict.fromkeys(USUAL_RATES, 0.0)
MACS = CostModel(rates=_FREE | dict.fromkeys(["kernel", "matrix", "depthwise"], 1.0))
PARAMS = CostModel(rates=_FREE | {"weights": 1.0})


@dataclass(frozen=True)
class CostLimit:
    changes: Floats
    """For each option, what it adds to the cost, as a share of the model's."""
    most: float
    """The share that may remain."""
    priority: float = 1.0


class RankOptions:
    """All layers' candidate ranks, as rows of a table. A layer's first row leaves it whole."""

    def __init__(self, layers: Sequence[FactorableLayer], align: int) -> None:
        self.layers = layers
        self._ranks = [_candidate_ranks(layer, align) for layer in layers]  # each (forms, axes)
        sizes = np.array([1 + len(ranks) for ranks in self._ranks], np.int64)
        self.whole: Choice = np.cumsum(sizes) - sizes
        self._layer = np.repeat(np.arange(len(layers)), sizes)

    def ranks(self, choice: Choice) -> dict[FactorableLayer, tuple[int, ...]]:
        forms = zip(self.layers, self._ranks, choice - self.whole, strict=True)
        return {layer: tuple(ranks[form - 1].tolist()) for layer, ranks, form in forms if form}

    def changes(self, costs: CostModel) -> Floats:
        return self._column(
            _price(layer, ranks.T, costs) - _price(layer, None, costs)
            for layer, ranks in zip(self.layers, self._ranks, strict=True)
        )

    def losses(self, whitened: Iterable[Tensor]) -> Floats:
        return self._column(map(_losses, self.layers, self._ranks, whitened))

    def choose(self, limits: Sequence[CostLimit], losses: Floats | None) -> Choice:
        """Choose rows to meet the limits, or come closest. With no losses, go by savings alone."""
        choice = self.whole.copy()
        while True:
            now, saved = choice[self._layer], np.zeros(len(self._layer))
            for each in limits:
                excess = 1 + each.changes[choice].sum() - each.most
                after = excess + each.changes - each.changes[now]
                saved += each.priority * (max(excess, 0) - after.clip(min=0))
            if not (helps := saved > 1e-12).any():
                return choice
            lost = 1 if losses is None else losses - losses[now]
            row = np.divide(lost, saved, out=np.full(len(saved), np.inf), where=helps).argmin()
            choice[self._layer[row]] = row

    def _column(self, by_layer: Iterable[Floats]) -> Floats:
        return np.concatenate([np.zeros(0), *(np.append(0.0, values) for values in by_layer)])


def saves(layer: FactorableLayer, ranks: Any) -> Any:
    """Whether the factors have fewer weights than the layer, and fewer MACs."""
    cheaper = [_price(layer, ranks, unit) < _price(layer, None, unit) for unit in (MACS, PARAMS)]
    return cheaper[0] & cheaper[1]


def _price(layer: FactorableLayer, ranks: Any, costs: CostModel) -> Any:
    return sum(map(costs.price, layer.work(ranks)))


def _candidate_ranks(layer: FactorableLayer, align: int) -> NDArray[np.int64]:
    def grid(most: int) -> list[int]:
        step = align * ceil(most / align / _GRID)
        return sorted({min(align, most), *range(step, most, step), most})

    outputs, inputs = layer.shape[:2]
    most = [min(rank, prod(layer.shape) // min(inputs, outputs) + 1) for rank in layer.most]
    ranks = np.array([*product(*map(grid, most))])
    return ranks[saves(layer, ranks.T)]


def _losses(layer: FactorableLayer, ranks: NDArray[np.int64], white: Tensor) -> Floats:
    """The squared whitened error at each row of `ranks`."""
    if layer.method == "svd":
        matrix = white.flatten(1)
        gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
        tail = torch.linalg.eigvalsh(gram.double()).clamp(min=0).cumsum(0).flip(0)
        return np.append(tail.numpy(), 0)[ranks[:, 0]]
    left = _tucker_losses(white)
    if layer.method == "tucker":
        return left[ranks[:, 0] - 1, ranks[:, 1] - 1]
    # CP has no spectrum, so its error is estimated by that of the best Tucker form of equal size.
    sizes = _price(replace(layer, method="tucker"), np.indices(left.shape) + 1, PARAMS).ravel()
    order = sizes.argsort()
    best = np.minimum.accumulate(left.ravel()[order])
    return np.interp(_price(layer, ranks.T, PARAMS), sizes[order], best)


def _tucker_losses(white: Tensor) -> Floats:
    """The error of a truncated HOSVD at each pair of ranks, as (inputs, outputs)."""
    core = white.flatten(2)
    for _ in range(2):  # turn the first axis to its principal directions, then swap the two
        rows = core.flatten(1)
        core = (torch.linalg.eigh(rows @ rows.T).eigenvectors.flip(1).T @ rows).view(core.shape)
        core = core.transpose(0, 1).contiguous()
    kept = core.double().square().sum(2).T.cumsum(0).cumsum(1).numpy()
    return kept[-1, -1] - kept
