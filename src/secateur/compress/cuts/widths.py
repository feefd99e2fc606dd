"""The search's ladders for `prune` and `decompose`, whose levels are fine enough for any budget.

A level is the share of the model's cost that a cut leaves.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from secateur.channels.analysis import Channels, analyse
from secateur.channels.costs import Cost, costs
from secateur.channels.cutting import cut
from secateur.channels.profiler import polynomial
from secateur.channels.sampler import leaving
from secateur.channels.scope import Bounds
from secateur.compress.cuts.base import CutContext, Ladder
from secateur.cost.fitting import Floats
from secateur.cost.landing import in_proportion
from secateur.cost.macs import count_macs
from secateur.decompose.decomposer import Decomposer, Ranks, plan_of, sketch_factors
from secateur.decompose.ranks import CostLimit, RankOptions
from secateur.model.module import Model
from secateur.prune.allocation import Limit
from secateur.prune.pruner import Pruner, budget_limits
from secateur.prune.resizing import InapplicableError
from secateur.reconstruct.reconstruction import reconstruction_macs, solver_macs
from secateur.spec.decomposition import Decompose
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget, Prune, Widths
from secateur.spec.trials import Design

_LEVEL_STEP = 0.985  # from one level to the next


class ChannelLadder(Ladder):
    """Channel pruning. The levels are points on one greedy path to the narrowest model."""

    in_config = True

    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        repair = {"images": shared.step.images} if design.plain else self.repair
        options = {"align": shared.align, **repair, **shared.scope(model.layers())}
        self._step = Prune(budget=Budget(macs=1.0), **options)
        self._pruner = pruner = Pruner(model, self._step, shared.context)
        if self._share(pruner.channels)(pruner.bounds.floor) > _LEVEL_STEP:
            raise InapplicableError("no layer can be narrowed; an `analyze` step says why")

    @property
    def levels(self) -> Sequence[float]:
        return list(self._widths)

    def step(self, level: float) -> dict[str, Any]:
        return self._step.plain(budget=None, align=None, widths=self._widths[level])

    def sketch(self, level: float) -> Model:
        return self._pruner.sketch(self._widths[level])

    def smallest(self) -> Model:
        removed = self._pruner.choose_most()
        return cut(self._pruner.channels, removed)

    @staticmethod
    def work(model: Model, images: int) -> float:
        fewer = min(images, max(128, images // 2))
        curvature = 3 * fewer * count_macs(model) + 1.5 * solver_macs(model, fewer)
        return curvature + reconstruction_macs(model, images, 0)

    @cached_property
    def _widths(self) -> dict[float, Widths]:
        """The layers' widths at each level, the mildest first."""
        key = "widths", self.model, self._step.images
        stops = self.shared.context.cache.get(key, self._greedy_path)
        budget = self.shared.step.budget
        if self.design.plain and budget and budget.counted == budget.limits():
            with suppress(BudgetError):  # the very widths that `prune` gives for this budget
                pruner = self._pruner
                removed = pruner.choose(partial(budget_limits, budget.counted))
                level = self._share(pruner.channels)(pruner.counts(removed))
                stops = {x: each for x, each in stops.items() if not level <= x <= self._limit}
                stops[level] = pruner.widths(removed)
        return dict(sorted(stops.items(), reverse=True))

    @property
    def _limit(self) -> float:
        meter = self.shared.meter
        return meter.limits[meter.units[0]]

    def _greedy_path(self) -> dict[float, Widths]:
        pruner, stops, last = self._pruner, {}, 1.0
        pruner.choose_most()  # freezes any group that fails its trial cut
        path, share = pruner.path(self._floor_limits), self._share(pruner.channels)
        for counts in path:
            if (level := share(counts)) <= last * _LEVEL_STEP or counts is path[-1]:
                stops[last := level] = pruner.widths(leaving(pruner.channels, counts))
        if not stops:
            raise InapplicableError("no layer passed its trial cut")
        return stops

    def _floor_limits(self, channels: Channels, bounds: Bounds) -> list[Limit]:
        units = [self._cost(unit, channels) for unit in self.shared.meter.units]
        return [Limit(cost, cost(bounds.floor)) for cost in units]

    def _share(self, channels: Channels) -> Any:
        """A function from the groups' sizes to the share of the cost that they leave."""
        return self._cost(self.shared.meter.units[0], channels).share

    def _cost(self, unit: str, channels: Channels) -> Cost:
        unit = "params" if unit == "size" else unit  # which also counts embedding tables
        return costs(channels).get(unit) or polynomial(self.shared.meter.prices(unit), channels)


class RankLadder(Ladder):
    """Low-rank decomposition. Each level's ranks are chosen greedily for its cost."""

    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        weighted = [layer.layer for layer in analyse(model).readers]
        self._step = Decompose(budget=Budget(macs=1.0), **self.repair, **shared.scope(weighted))
        self._decomposer, meter = Decomposer(model, self._step, shared.context), shared.meter
        self._options = RankOptions(self._decomposer.layers, shared.align)
        prices = {unit: meter.prices(unit) for unit in meter.units}
        self._changes = {u: self._options.changes(p) / (p(model) or 1) for u, p in prices.items()}
        changes = self._changes[meter.units[0]]
        self._cheapest = self._options.choose([CostLimit(changes, 0)], None)
        self._floor = max(1 + changes[self._cheapest].sum(), 1e-3)
        if self._floor > _LEVEL_STEP:
            raise InapplicableError("no layer has factors that would cost less than it does")

    @property
    def levels(self) -> Sequence[float]:
        count = int(np.log(self._floor) / np.log(_LEVEL_STEP))
        return np.geomspace(1, self._floor, count + 1)[1:].tolist()

    def step(self, level: float) -> dict[str, Any]:
        ranks = {layer.name: each for layer, each in self._ranks(level).items()}
        return plan_of(self._step, ranks)[0]

    def sketch(self, level: float) -> Model:
        return sketch_factors(self.model, self._ranks(level))

    def smallest(self) -> Model:
        return sketch_factors(self.model, self._options.ranks(self._cheapest))

    @staticmethod
    def work(model: Model, images: int) -> float:
        whitening = 3 * images * count_macs(model) + solver_macs(model, 0)
        return whitening + reconstruction_macs(model, images, 0)

    @cached_property
    def _losses(self) -> Floats:
        return self.shared.context.cache.get(
            ("rank losses", self.model), lambda: self._options.losses(self._decomposer.whitened())
        )

    def _ranks(self, level: float) -> Ranks:
        aims = in_proportion(self.shared.meter.limits, level)
        limits = [CostLimit(self._changes[unit], aim) for unit, aim in aims.items()]
        return self._options.ranks(self._options.choose(limits, self._losses))
