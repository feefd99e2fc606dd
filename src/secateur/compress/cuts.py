"""The kinds of cut behind one interface: a ladder of levels, and a model for each.

A level is the share of the cost that a cut leaves by its own rough estimate. What it really saves
and loses is found by trying.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, ClassVar

import numpy as np

from secateur.channels.analysis import Channels, Units, analyse
from secateur.channels.costs import Cost, costs
from secateur.channels.cutting import cut
from secateur.channels.scope import Bounds
from secateur.compress.meter import Meter
from secateur.compress.probe import Probe
from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.cost.work import itemise
from secateur.decompose.decomposer import Decomposer, Ranks, sketch_factors
from secateur.decompose.ranks import CostLimit, Menu
from secateur.model.module import Model
from secateur.profiling.profiler import Profiler, polynomial
from secateur.prune.allocation import Limit
from secateur.prune.blocks import Block, block_losses, drop_blocks, find_blocks
from secateur.prune.pruner import Pruner
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import Sides, image_size, lower_resolution, may_crop, smaller_sizes
from secateur.prune.tokens import find_encoder, merge_tokens, merged_share
from secateur.quantize.quantizer import Quantizer, sketch
from secateur.quantize.sizes import quantize_within
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct, reconstruction_macs, solver_macs
from secateur.span import Span
from secateur.spec.compression import Compress
from secateur.spec.decomposition import Decompose
from secateur.spec.errors import BudgetError
from secateur.spec.patterns import matches
from secateur.spec.pruning import Budget, Prune
from secateur.spec.quantization import Quantize
from secateur.spec.runtimes import Precision

_LEVEL_STEP = 0.985  # between the levels of a kind that can land anywhere
_TIGHTEST_CROP = 0.7  # of each side
_FEWEST_INT8_IMAGES = 32


@dataclass(frozen=True)
class Effort:
    """What a repair may spend."""

    images: int
    passes: int = 0
    repair: bool = True
    """A model can do without a block's repair, though not without a layer's."""

    @property
    def options(self) -> dict[str, Any]:
        return {"images": self.images, "passes": self.passes}


@dataclass
class Setting:
    """What the cuts of one search share."""

    dense: Model
    step: Compress
    context: Context
    meter: Meter
    probe: Probe
    float_layers: Sequence[str] = field(default_factory=tuple)
    """Those that int8 spares."""
    precision: Precision = "int8"
    """What the kind `int8` stands for, which a limit on size may make fewer or more bits."""

    def quantized_sketch(self, model: Model) -> Model:
        return sketch(model, self.precision, self.context.bench.target)

    @cached_property
    def align(self) -> int:
        measured = self.step.budget is None or bool(self.step.budget.metrics)
        return Profiler(self.dense, self.context).align(self.step.align, measured=measured)

    def scope(self, layers: Iterable[str]) -> dict[str, Any]:
        """`include` and `exclude`, less the patterns whose layers an earlier cut has dropped."""
        names, include = list(layers), self.step.include

        def matching(patterns: Iterable[str]) -> tuple[str, ...]:
            return tuple(p for p in patterns if any(matches(name, p) for name in names))

        return {"include": include and matching(include), "exclude": matching(self.step.exclude)}


class Cut(ABC):
    """One kind of cut on one model. Making it is quick, and may raise InapplicableError."""

    recipe: ClassVar[str]
    """Its name in a candidate's recipe."""
    repairs: ClassVar[bool] = False
    """Whether it collects statistics and reconstructs, which takes most of a search's time."""

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        self.model, self.setting, self.effort = model, setting, effort

    @property
    @abstractmethod
    def levels(self) -> Sequence[float]:
        """The mildest first."""

    @abstractmethod
    def sketch(self, level: float) -> Model:
        """A model that costs what the level's does. It may share tensors, or be unrepaired."""

    @abstractmethod
    def describe(self, level: float) -> str: ...

    def build(self, level: float) -> Model:
        return deepcopy(self.sketch(level))

    def smallest(self) -> Model:
        """A sketch of the deepest level, made with no statistics."""
        return self.sketch(self.levels[-1])

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        """About the MACs that it takes to build, statistics included."""
        return 0

    def nearest(self, level: float) -> float:
        return min(self.levels, key=lambda offered: abs(np.log(offered / level)))


class ResolutionCut(Cut):
    recipe = "resolution"

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        self._full = image_size(model)
        self._sizes = {prod(size) / prod(self._full): size for size in smaller_sizes(model)}
        self._tightness = None if may_crop(model) else 0.0

    @property
    def levels(self) -> Sequence[float]:
        return list(self._sizes)

    def sketch(self, level: float) -> Model:
        return lower_resolution(self.model, self._sizes[level], self._crop(level, self._tightness))

    def build(self, level: float) -> Model:
        if self._tightness is None:
            self._tightness = min((0.0, 0.6, 1.0), key=partial(self._harm, level))
        return super().build(level)

    def describe(self, level: float) -> str:
        size, crop = self._sizes[level], self._crop(level, self._tightness)
        steps = ["cropped to {}x{}".format(*crop)] * (crop != self._full)
        steps += ["resized to {}x{}".format(*size)] * (crop != size)
        return "images of {}x{} are ".format(*self._full) + " and ".join(steps)

    def _crop(self, level: float, tightness: float | None) -> Sides:
        """From the whole image at a tightness of 0, to no resize at all at 1."""
        height, width = (
            max(size, round(full * max(_TIGHTEST_CROP, (size / full) ** (tightness or 0))))
            for size, full in zip(self._sizes[level], self._full, strict=True)
        )
        return height, width

    def _harm(self, level: float, tightness: float) -> float:
        """A crop must be clearly better, since it blinds the model to the edges."""
        model = lower_resolution(self.model, self._sizes[level], self._crop(level, tightness))
        probe = self.setting.probe
        harm = probe.divergence(probe.with_best_gain(model, self.model), self.model)
        return harm * (1 + tightness / 10)


class TokenCut(Cut):
    recipe = "tokens"

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        self._encoder = encoder = find_encoder(model)
        shares = {count: merged_share(encoder, count) for count in range(encoder.patches // 4 + 1)}
        self._counts = {share: n for n, share in reversed(shares.items()) if share < 1}
        if not self._counts:
            raise InapplicableError("there are too few tokens")
        self.sketch(self.levels[-1])  # or find that the graph cannot follow

    @property
    def levels(self) -> Sequence[float]:
        return sorted(self._counts, reverse=True)

    def sketch(self, level: float) -> Model:
        return merge_tokens(self.model, self._encoder, self._counts[level])

    def describe(self, level: float) -> str:
        if not (count := self._counts[level]):
            return "the last layer computes only the tokens that are read"
        return f"{count} of {self._encoder.patches} tokens are merged after each attention"


class BlockCut(Cut):
    recipe, repairs = "blocks", True

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        if not (found := find_blocks(model)):
            raise InapplicableError("the model has no residual branch")
        self._blocks = [block for block in found if all(map(self._in_scope, block.layers))]
        if not self._blocks:
            raise InapplicableError("every residual branch has a layer that is protected")

    @property
    def levels(self) -> Sequence[float]:
        return list(self._ladder)

    def sketch(self, level: float) -> Model:
        return drop_blocks(self.model, self._ladder[level])

    def build(self, level: float) -> Model:
        bare, context, probe = super().build(level), self.setting.context, self.setting.probe
        if not self.effort.repair:
            return bare
        model = deepcopy(bare)
        calibration = Calibration.of(self.model, context, self.effort.images)
        passes = self.effort.passes
        reconstruct(model, self.model, Correspondence(), calibration, passes, context.reporter)
        # With few samples for its width, a fit can lose more than it repairs.
        return min(model, bare, key=lambda each: probe.divergence(each, self.model))

    def smallest(self) -> Model:
        return drop_blocks(self.model, self._blocks)

    def describe(self, level: float) -> str:
        dropped = [block.name for block in self._blocks if block in self._ladder[level]]
        return f"dropped {', '.join(dropped)}"

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        ranking = (1 + len(find_blocks(model)) / 2) * _ranking_images(effort) * count_macs(model)
        return ranking + effort.repair * reconstruction_macs(model, effort.images, effort.passes)

    @cached_property
    def _ladder(self) -> dict[float, list[Block]]:
        """Each level drops one more block: the one that loses least for what it costs."""
        context, meter = self.setting.context, self.setting.meter
        calibration = Calibration.of(self.model, context, _ranking_images(self.effort))
        progress = Span(context.reporter, "ranking blocks").report
        losses = block_losses(self.model, self._blocks, calibration, progress)
        prices, by_node = meter.prices(meter.units[0]), dict[str, float]()
        for work in itemise(self.model):
            by_node[work.node] = by_node.get(work.node, 0) + prices.price(work)
        shares = np.array([sum(by_node.get(n.name, 0) for n in b.nodes) for b in self._blocks])
        shares = (shares / sum(by_node.values())).clip(min=1e-6)
        order = np.argsort(losses / shares)
        left = (1 - shares[order].cumsum()).clip(min=1e-3).tolist()
        return {share: [self._blocks[i] for i in order[:n]] for n, share in enumerate(left, 1)}

    def _in_scope(self, layer: str) -> bool:
        step, named = self.setting.step, partial(matches, layer)
        included = step.include is None or any(map(named, step.include))
        return included and not any(map(named, step.exclude))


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
        return self._pruner.apply(*self._choose(level))

    def smallest(self) -> Model:
        removed = self._pruner.choose_most()
        return cut(self._pruner.channels, removed)

    def describe(self, level: float) -> str:
        widths = self._pruner.describe(*self._choose(level)).widths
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
        self._menu = Menu(self._decomposer.layers, setting.align)
        prices = {unit: meter.prices(unit) for unit in meter.units}
        self._changes = {u: self._menu.changes(p) / (p(model) or 1) for u, p in prices.items()}
        changes = self._changes[meter.units[0]]
        self._cheapest = self._menu.choose([CostLimit(changes, 0)], None)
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
        return sketch_factors(self.model, self._menu.ranks(self._cheapest))

    def describe(self, level: float) -> str:
        return f"{len(self._ranks(level))} layers are replaced by thinner factors"

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        whitening = 3 * effort.images * count_macs(model) + solver_macs(model, 0)
        return whitening + reconstruction_macs(model, effort.images, effort.passes)

    @cached_property
    def _losses(self) -> Any:
        return self._menu.losses(self._decomposer.whitened())

    def _ranks(self, level: float) -> Ranks:
        aims = self.setting.meter.aims(level)
        limits = [CostLimit(self._changes[unit], aim) for unit, aim in aims.items()]
        return self._menu.ranks(self._menu.choose(limits, self._losses))


class Quantization(Cut):
    """Not a cut, but it trades divergence for time and size as they do."""

    recipe = "quantize"

    @property
    def levels(self) -> Sequence[float]:
        return [0.5]

    def sketch(self, level: float) -> Model:
        return self.setting.quantized_sketch(self.model)

    def build(self, level: float) -> Model:
        setting, model = self.setting, deepcopy(self.model)
        # The probe is sized to the time, so a hurried search calibrates on fewer samples too.
        images = min(Quantize().images, max(_FEWEST_INT8_IMAGES, len(setting.probe.split) // 2))
        if setting.precision == "int4" and setting.meter.most_bytes:
            with suppress(BudgetError):  # a trial may well be too large
                limit = setting.meter.most_bytes
                return quantize_within(model, setting.context, limit, "int4", images)
        quantizer = Quantizer(model, setting.context, images, setting.precision)
        return quantizer.convert(setting.float_layers)

    def describe(self, level: float) -> str:
        spared = len(self.setting.float_layers)
        return f"the layers are in {self.setting.precision}" + f", all but {spared}" * bool(spared)

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        return 200 * count_macs(model) + 8000 * count_params(model)


CUTS: dict[str, type[Cut]] = {
    "resolution": ResolutionCut,
    "blocks": BlockCut,
    "channels": ChannelCut,
    "ranks": RankCut,
    "tokens": TokenCut,
    "int8": Quantization,
}
"""In the order in which they are applied. A repair pairs positions, so tokens merge after it."""


def _ranking_images(effort: Effort) -> int:
    return min(effort.images, max(16, min(64, effort.images // 4)))


def _levels_down_to(floor: float) -> list[float]:
    if floor > _LEVEL_STEP:
        return []
    steps = int(np.log(floor := max(floor, 1e-4)) / np.log(_LEVEL_STEP))
    return np.geomspace(1, floor, min(steps, 300) + 1)[1:].tolist()
