"""Choosing a type for each matrix: the least expected divergence within the limits."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secateur.language.decoder import Decoder
from secateur.language.gguf_file import padded
from secateur.language.grids import row_bytes

_BLENDS = 9  # ways to weigh two limits against each other
_BISECTIONS = 50


class TypeLimit(NamedTuple):
    cost: Callable[[str, str], float]
    """Of a matrix, by its name, in a type."""
    most: float
    """For their sum."""


def bytes_in(model: Decoder) -> Callable[[str, str], float]:
    shapes = model.matrices
    return lambda name, kind: padded(shapes[name][0] * row_bytes(kind, shapes[name][1]))


def allocate(
    losses: Mapping[str, Mapping[str, float]], limits: Sequence[TypeLimit]
) -> dict[str, str] | None:
    """For one limit or two. None if no choice keeps to them."""
    kinds = list(dict.fromkeys(kind for each in losses.values() for kind in each))
    loss = np.array([[each.get(kind, np.inf) for kind in kinds] for each in losses.values()])
    costs = np.array([[[limit.cost(n, k) for k in kinds] for n in losses] for limit in limits])
    most, rows = np.array([limit.most for limit in limits]), np.arange(len(loss))
    scaled = costs / np.abs(costs).max(2).sum(1).clip(1e-30)[:, None, None]
    prices = [
        w * scaled[0] + (1 - w) * scaled[-1]
        for w in np.linspace(0, 1, _BLENDS ** (len(limits) - 1))
    ]
    # An embedding can be a third of the file, which is too large a step for a price to settle.
    largest, found = np.abs(scaled).sum((0, 2)).argmax(), []
    for kind in np.flatnonzero(np.isfinite(loss[largest])):
        fixed = loss.copy()
        fixed[largest, np.arange(len(kinds)) != kind] = np.inf
        choices = (_at_a_price(fixed, price, costs, most) for price in prices)
        found += [_topped_up(each, loss, costs, most) for each in choices if each is not None]
    if not found:
        return None
    best = min(found, key=lambda choice: loss[rows, choice].sum())
    return {name: kinds[kind] for name, kind in zip(losses, best, strict=True)}


Table = NDArray[np.float64]
Choice = NDArray[np.intp]


def _at_a_price(loss: Table, price: Table, costs: Table, most: Table) -> Choice | None:
    """Each matrix's best type at the lowest rate for cost at which all of them fit."""
    rows, low, high, fitting = np.arange(len(loss)), -30.0, 30.0, None
    for _ in range(_BISECTIONS):
        choice = (loss + 10 ** (middle := (low + high) / 2) * price).argmin(1)
        if (costs[:, rows, choice].sum(1) <= most).all():
            high, fitting = middle, choice
        else:
            low = middle
    return fitting


def _topped_up(choice: Choice, loss: Table, costs: Table, most: Table) -> Choice:
    """Spends what is left, on the largest gains that still fit."""
    rows = np.arange(len(loss))
    while True:
        now = costs[:, rows, choice]  # (limits, matrices)
        fits = (costs - now[..., None] <= (most - now.sum(1))[:, None, None]).all(0)
        gains = np.where(fits, loss[rows, choice][:, None] - loss, 0)
        row, kind = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, kind] <= 0:
            return choice
        choice[row] = kind
