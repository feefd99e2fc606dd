"""Cuts that leave narrower layers or thinner factors, and so can land on any cost."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from secateur.channels.analysis import Channels, Units, analyse
from secateur.channels.costs import Cost, costs
from secateur.channels.cutting import cut
from secateur.channels.scope import Bounds
from secateur.compress.cuts.base import Cut, Effort, Setting
from secateur.cost.macs import count_macs
from secateur.decompose.decomposer import Decomposer, Ranks, sketch_factors
from secateur.decompose.ranks import CostLimit, RankOptions
from secateur.model.module import Model
from secateur.profiling.profiler import polynomial
from secateur.prune.allocation import Limit
from secateur.prune.pruner import Pruner
from secateur.prune.resizing import InapplicableError
from secateur.reconstruct.reconstruction import reconstruction_macs, solver_macs
from secateur.spec.decomposition import Decompose
from secateur.spec.pruning import Budget, Prune

_LEVEL_STEP = 0.985  # between the levels of a kind that can land anywhere


class ChannelCut(Cut):
    recipe, repairs = "prune", True

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        options = {"align": setting.align, **effort.options, **setting.scope(model.layers())}
        self._pruner = Pruner(model, Prune(budget=Budget(macs=1.0), **options), setting.context)
        self._chosen: dict[float, tuple[Units, Channels]] = {}
        floor = self._cost(setting.meter.units[0], self._pruner.channels).share
        self._levels = _levels_down_to(floor(self._pruner.bounds.floor))
        if not self._levels:
            raise InapplicableError("no layer can be narrowed; an `analyze` step says why")

    @property
    def levels(self) -> Sequence[float]:
        return self._levels

    def sketch(self, level: float) -> Model:
        removed, channels = self._choose(level)
        return cut(channels, removed)

    def build(self, level: float) -> Model:
        return self._pruner.narrow(self._pruner.widths(*self._choose(level)), last=False)

    def smallest(self) -> Model:
        removed = self._pruner.choose_most()
        return cut(self._pruner.channels, removed)

    def describe(self, level: float) -> str:
        widths = self._pruner.describe(self._pruner.widths(*self._choose(level))).widths
        lost = [width.before - width.after for width in widths if width.after < width.before]
        return f"{len(lost)} of {len(widths)} layers lose {sum(lost)} channels in all"

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        images = min(effort.images, max(128, effort.images // 2))
        curvature = 3 * images * count_macs(model) + 1.5 * solver_macs(model, images)
        return curvature + reconstruction_macs(model, effort.images, effort.passes)

    def _choose(self, level: float) -> tuple[Units, Channels]:
        if level not in self._chosen:
            removed = self._pruner.choose(partial(self._limits, level))
            self._chosen[level] = removed, self._pruner.channels
        return self._chosen[level]

    def _limits(self, level: float, channels: Channels, bounds: Bounds) -> list[Limit]:
        aims = [(self._cost(u, channels), aim) for u, aim in self.setting.meter.aims(level).items()]
        return [Limit(cost, max(aim * cost.dense, cost(bounds.floor))) for cost, aim in aims]

    def _cost(self, unit: str, channels: Channels) -> Cost:
        unit = "params" if unit == "size" else unit  # which also counts embedding tables
        return costs(channels).get(unit) or polynomial(self.setting.meter.prices(unit), channels)


class RankCut(Cut):
    recipe, repairs = "decompose", True

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        weighted = [layer.layer for layer in analyse(model).readers]
        step = Decompose(budget=Budget(macs=1.0), **effort.options, **setting.scope(weighted))
        self._decomposer, meter = Decomposer(model, step, setting.context), setting.meter
        self._options = RankOptions(self._decomposer.layers, setting.align)
        prices = {unit: meter.prices(unit) for unit in meter.units}
        self._changes = {u: self._options.changes(p) / (p(model) or 1) for u, p in prices.items()}
        changes = self._changes[meter.units[0]]
        self._cheapest = self._options.choose([CostLimit(changes, 0)], None)
        self._levels = _levels_down_to(1 + changes[self._cheapest].sum())
        if not self._levels:
            raise InapplicableError("no layer has factors that would cost less than it does")

    @property
    def levels(self) -> Sequence[float]:
        return self._levels

    def sketch(self, level: float) -> Model:
        return sketch_factors(self.model, self._ranks(level))

    def build(self, level: float) -> Model:
        return self._decomposer.apply(self._ranks(level))

    def smallest(self) -> Model:
        return sketch_factors(self.model, self._options.ranks(self._cheapest))

    def describe(self, level: float) -> str:
        return f"{len(self._ranks(level))} layers are replaced by thinner factors"

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        whitening = 3 * effort.images * count_macs(model) + solver_macs(model, 0)
        return whitening + reconstruction_macs(model, effort.images, effort.passes)

    @cached_property
    def _losses(self) -> Any:
        return self._options.losses(self._decomposer.whitened())

    def _ranks(self, level: float) -> Ranks:
        aims = self.setting.meter.aims(level)
        limits = [CostLimit(self._changes[unit], aim) for unit, aim in aims.items()]
        return self._options.ranks(self._options.choose(limits, self._losses))


def _levels_down_to(floor: float) -> list[float]:
    if floor > _LEVEL_STEP:
        return []
    steps = int(np.log(floor := max(floor, 1e-4)) / np.log(_LEVEL_STEP))
    return np.geomspace(1, floor, min(steps, 300) + 1)[1:].tolist()
