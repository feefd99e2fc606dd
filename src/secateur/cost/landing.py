"""Landing on a budget: finding the mildest cut that meets it, in few measurements."""

from collections.abc import Callable, Mapping, Sequence
from math import log
from typing import TypeVar

import numpy as np

Unit = TypeVar("Unit")

_FULL = 0.975  # a cut that uses this much of its budget is not worth landing closer
_AIM = 0.99
_TRIES = 7


def land(
    levels: Sequence[float], start: float, excess: Callable[[float], float], *, exact: bool = False
) -> float:
    """The mildest level whose cost is within the budget, or else the deepest.

    `levels` are estimates of the share that is left, the mildest first. `excess` gives a level's
    real cost as a multiple of the budget. With `exact`, a close landing is not good enough.
    """
    logs, aim = np.log(levels), log(start)
    found: dict[int, float] = {}  # by place among the levels, the logarithm of the excess
    misses, holds = -1, len(levels)
    while holds - misses > 1:
        place = int(np.clip(np.abs(logs - aim).argmin(), misses + 1, holds - 1))
        found[place] = log(max(excess(levels[place]), 1e-9))
        misses, holds = (misses, place) if found[place] <= 0 else (place, holds)
        if holds in found and not exact and (found[holds] >= log(_FULL) or len(found) >= _TRIES):
            break
        if misses in found and holds in found:  # regula falsi, kept from crawling on a plateau
            share = (found[misses] - log(_AIM)) / (found[misses] - found[holds])
            aim = logs[misses] + np.clip(share, 0.25, 0.75) * (logs[holds] - logs[misses])
        else:  # the hardware may ignore the estimate, so each try strides further
            aim = logs[place] + (log(_AIM) - found[place]) * 1.5 ** (len(found) - 1)
    return levels[min(holds, len(levels) - 1)]


def in_proportion(limits: Mapping[Unit, float], level: float) -> dict[Unit, float]:
    """A level as a share for each unit. One with a looser limit is asked for less."""
    depths = {unit: -log(min(limit, 0.999)) for unit, limit in limits.items()}
    return {unit: level ** (depth / max(depths.values())) for unit, depth in depths.items()}
