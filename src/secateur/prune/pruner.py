"""Pruning: score, allocate, check, cut, repair."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from secateur.channels.analysis import Channels, Units, analyse
from secateur.channels.columns import unread
from secateur.channels.costs import Counts, costs
from secateur.channels.cutting import cut
from secateur.channels.profiler import Profiler
from secateur.channels.safety import find_faults
from secateur.channels.sampler import leaving
from secateur.channels.scope import Bounds, analyse_scope
from secateur.context import Context
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.prune.allocation import Allocation, Importance, Limit
from secateur.prune.importance.curvature import measure_curvature
from secateur.prune.importance.magnitude import score_by_magnitude
from secateur.prune.importance.obs import ObsImportance
from secateur.prune.importance.taylor import score_by_taylor
from secateur.prune.inventory import group_reports, smallest_budget
from secateur.prune.widths import WidthTable
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct
from secateur.runtimes.base import SharedWidth
from secateur.span import Span
from secateur.spec.errors import BudgetError, InvalidRequestError
from secateur.spec.pruning import Prune, PruneResult, Width, Widths

Limits = Callable[[Channels, Bounds], list[Limit] | None]
"""What must hold, for an analysis of the model. None asks for just the unread channels."""


def remaining_units(channels: Channels, removed: Units) -> Counts:
    return np.array([np.sum(~removed[group]) for group in channels.groups], np.int64)


def budget_limits(
    budget: Mapping[str, float] | None, channels: Channels, bounds: Bounds
) -> list[Limit] | None:
    if budget is None:
        return None
    limits = []
    for unit, cost in costs(channels).items():
        if unit not in budget:
            continue
        # The slack keeps a budget computed as narrow / dense from being missed by rounding.
        limits.append(Limit(cost, budget[unit] * cost.dense * (1 + 1e-12)))
        if limits[-1].excess(bounds.floor) > 0:
            least = smallest_budget(channels, bounds)[unit]
            coarse = limits[-1].excess(Bounds.of(channels).floor) <= 0
            fix = "lower `align`" if coarse else "see in an `analyze` step what is frozen"
            fix = fix if bounds.ties is None else "use `compress`, which also drops whole layers"
            raise BudgetError(
                f"budget.{unit}: {budget[unit]:g} is out of reach; the smallest reachable is "
                f"{least:g}. Ask for at least that, or {fix}"
            )
    return limits


class Pruner:
    """Prunes one model, to as many budgets as are asked of it, from one set of statistics."""

    def __init__(self, model: Model, step: Prune, context: Context) -> None:
        has_data = context.feed is not None and context.feed.trainable
        self.method = step.method or ("refit" if has_data else "magnitude")
        self.channels, self._frozen = analyse_scope(model, step)
        self._step, self._context = step, context
        self._scoped = self.channels  # as a plan's replay finds them, before any trial cut
        self.profiler = Profiler(model, context)
        self._calibration = None
        if self.method in ("refit", "taylor", "ecc"):
            self._calibration = Calibration.of(model, context, step.images)
        elif step.method is None:
            context.reporter.warn(
                "with no training data, pruning is by magnitude and the result is unrepaired, so "
                "it is probably much worse; give a dataset, even a small one without labels"
            )
        self._statistics: tuple[Channels, Callable[[], Importance]] | None = None
        self._proved = np.zeros(0, bool)  # the labels of the last cut that passed its trial

    @cached_property
    def align(self) -> int:
        budget = self._step.budget
        return self.profiler.align(self._step.align, measured=bool(budget and budget.metrics))

    @property
    def bounds(self) -> Bounds:
        return Bounds.of(self.channels, self.align, self._shared)

    def choose(self, limits: Limits) -> Units:
        """The units to remove, at the least loss."""
        return self._proven(lambda: self._allocation(limits).removed)

    def path(self, limits: Limits) -> list[Counts]:
        """The groups' sizes after each move toward the limits, which is the way to milder ones."""
        with torch.no_grad(), reusing_memory():
            return self._allocation(limits).path

    def widths(self, removed: Units, channels: Channels | None = None) -> Widths:
        """`channels` is the analysis that `removed` was chosen in; by default the latest."""
        gone = np.zeros(self._scoped.count, bool)
        gone[self._scoped.unit[removed[(channels or self.channels).unit]]] = True
        return self._table.widths(remaining_units(self._scoped, gone))

    def choose_most(self) -> Units:
        """As many units as can go, with no thought for which."""
        return self._proven(lambda: leaving(self.channels, self.bounds.floor))

    @torch.no_grad()
    def _proven(self, choose: Callable[[], Units]) -> Units:
        """A group whose trial cut fails is frozen, and the rest pay for it."""
        while True:
            with reusing_memory():
                removed = choose()
            if not (faults := find_faults(self.channels, removed)):
                self._proved = removed[self.channels.unit]
                return removed
            for _, reason in faults:
                self._context.reporter.warn(f"some channels are left whole because {reason}")
            self._frozen += faults
            self.channels = analyse(self.channels.model, self._frozen)

    def counts(self, removed: Units) -> Counts:
        return remaining_units(self.channels, removed)

    def sketch(self, widths: Widths) -> Model:
        """A model of these widths, to be timed."""
        return cut(self._scoped, leaving(self._scoped, self._table.counts(widths)))

    @torch.no_grad()
    def narrow(self, widths: Widths, *, last: bool = True) -> Model:
        """The repaired model of these widths. Unless it is the `last`, the statistics are kept.

        A budget only finds the widths. The channels are chosen here, so that a plan's `widths`
        give the very model that the budget gave.
        """
        channels, counts = self._scoped, self._table.counts(widths)
        bounds = replace(Bounds.of(channels), floor=counts)
        allocation = Allocation(channels, bounds, self._unread(channels))
        allocation.remove_unread(None)
        if (allocation.counts > counts).any():
            with reusing_memory():
                allocation.remove_to_floor(self._scorer(channels), self._span("choosing", 0.3, 0.3))
        if last:
            self._statistics = None  # the repair needs their memory
        removed = allocation.removed
        proved = np.array_equal(removed[channels.unit], self._proved)
        for _, reason in () if proved else find_faults(channels, removed):
            raise InvalidRequestError(
                f"widths: {reason}; give a `budget`, which avoids such layers"
            )
        pruned = cut(channels, removed)
        harmless = unread(channels) & channels.exact
        if self._calibration and (removed & ~harmless).any():
            span = Span(self._context.reporter, "repairing", 0.3, 1)
            kept = Correspondence.of_cut(channels, removed)
            reconstruct(pruned, channels.model, kept, self._calibration, self._step.passes, span)
        return pruned

    def describe(self, widths: Widths) -> PruneResult:
        channels, counts = self._scoped, self._table.counts(widths)
        stays = ~leaving(channels, counts)[channels.unit]
        layers = {
            r.layer: Width(layer=r.layer, before=len(r.outputs), after=stays[r.outputs].sum())
            for r in channels.readers
        }
        return PruneResult(
            method=self.method,
            remaining={unit: cost.share(counts) for unit, cost in costs(channels).items()},
            align=self.align,
            widths=tuple(layers.values()),
            frozen=tuple(group for group in group_reports(self.channels) if group.frozen),
        )

    @cached_property
    def _shared(self) -> list[SharedWidth] | None:
        model, context = self.channels.model, self._context
        if not context.bench.target.from_config:
            return None
        find = partial(context.bench.runtime.shared_widths, model)
        return context.cache.get(("shared widths", model), find)

    @cached_property
    def _table(self) -> WidthTable:
        return WidthTable(self._scoped)

    def _unread(self, channels: Channels) -> Units:
        return unread(channels) & (channels.exact if self.method == "dead" else True)

    def _allocation(self, find_limits: Limits) -> Allocation:
        channels, bounds = self.channels, self.bounds
        limits = find_limits(channels, bounds)
        allocation = Allocation(channels, bounds, self._unread(channels))
        if limits is not None and bounds.ties is not None:
            allocation.remove_tied(self._scorer(channels), limits)
            return allocation
        allocation.remove_unread(limits)
        if limits is not None and not allocation.meets(limits):
            progress = self._span("choosing", 0.25, 0.3)
            allocation.remove_cheapest(self._scorer(channels), limits, progress)
        return allocation

    def _scorer(self, channels: Channels) -> Importance:
        """A fresh one, from statistics that are collected once."""
        if self._statistics is None or self._statistics[0] is not channels:
            self._statistics = channels, self._collect(channels)
        return self._statistics[1]()

    def _collect(self, channels: Channels) -> Callable[[], Importance]:
        progress = self._span("calibrating", 0, 0.25)
        if self._calibration is None:
            return partial(deepcopy, score_by_magnitude(channels))
        key = "curvature", channels.model, channels.unit.tobytes(), len(self._calibration)
        if (blocks := self._context.cache.find(key)) is None:
            self._context.reporter.log(f"calibrating on {len(self._calibration)} training images")
            if self.method == "taylor":
                return partial(deepcopy, score_by_taylor(channels, self._calibration, progress))
            blocks = measure_curvature(channels, self._calibration.fewer(0.5), progress)
            self._context.cache.put(key, blocks)
        return partial(ObsImportance, blocks, channels.count)

    def _span(self, phase: str, start: float, end: float) -> Callable[[float], None]:
        return Span(self._context.reporter, phase, start, end).report
