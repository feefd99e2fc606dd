"""Pruning: score, allocate, check, cut, repair."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property, partial

import numpy as np
import torch

from secateur.channels.analysis import Channels, Units, analyse
from secateur.channels.columns import unread
from secateur.channels.costs import Counts, costs
from secateur.channels.cutting import cut
from secateur.channels.safety import find_faults
from secateur.channels.scope import Bounds, analyse_scope
from secateur.context import Context
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.profiling.profiler import Profiler
from secateur.profiling.samples import leaving
from secateur.prune.allocation import Allocation, Limit, Scorer
from secateur.prune.importance.curvature import measure_curvature
from secateur.prune.importance.magnitude import score_by_magnitude
from secateur.prune.importance.obs import ObsImportance
from secateur.prune.importance.taylor import score_by_taylor
from secateur.prune.inventory import group_reports, smallest_budget
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct
from secateur.span import Span
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Prune, PruneResult, Width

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
        self.profiler = Profiler(model, context)
        self._calibration = None
        if self.method in ("refit", "taylor", "ecc"):
            self._calibration = Calibration.of(model, context, step.images)
        elif step.method is None:
            context.reporter.warn(
                "with no training data, pruning is by magnitude and the result is unrepaired, so "
                "it is probably much worse; give a dataset, even a small one without labels"
            )
        self._new_scorer: Callable[[], Scorer] | None = None

    @cached_property
    def align(self) -> int:
        budget = self._step.budget
        return self.profiler.align(self._step.align, measured=bool(budget and budget.metrics))

    @property
    def bounds(self) -> Bounds:
        return Bounds.of(self.channels, self.align)

    def choose(self, limits: Limits) -> Units:
        """The units to remove, at the least loss."""
        return self._proven(partial(self._allocate, limits))

    def forget_statistics(self) -> None:
        """Free their memory for the repair, where no other budget is to come."""
        self._new_scorer = None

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
                return removed
            for _, reason in faults:
                self._context.reporter.warn(f"some channels are left whole because {reason}")
            self._frozen += faults
            self.channels, self._new_scorer = analyse(self.channels.model, self._frozen), None

    @torch.no_grad()
    def apply(self, removed: Units, channels: Channels | None = None) -> Model:
        """`channels` is the analysis that `removed` was chosen in; by default the latest."""
        channels = channels or self.channels
        pruned = cut(channels, removed)
        harmless = unread(channels) & channels.exact
        if self._calibration and (removed & ~harmless).any():
            span = Span(self._context.reporter, "repairing", 0.3, 1)
            kept = Correspondence.of_cut(channels, removed)
            reconstruct(pruned, channels.model, kept, self._calibration, self._step.passes, span)
        return pruned

    def describe(self, removed: Units, channels: Channels | None = None) -> PruneResult:
        channels = channels or self.channels
        counts = remaining_units(channels, removed)
        stays = ~removed[channels.unit]
        widths = {
            r.layer: Width(layer=r.layer, before=len(r.outputs), after=stays[r.outputs].sum())
            for r in channels.readers
        }
        return PruneResult(
            method=self.method,
            remaining={unit: cost.share(counts) for unit, cost in costs(channels).items()},
            align=self.align,
            widths=tuple(widths.values()),
            frozen=tuple(group for group in group_reports(channels) if group.frozen),
        )

    def _allocate(self, find_limits: Limits) -> Units:
        channels, bounds = self.channels, self.bounds
        limits = find_limits(channels, bounds)
        dead = unread(channels) & (channels.exact if self.method == "dead" else True)
        allocation = Allocation(channels, bounds, dead)
        allocation.remove_unread(limits)
        if limits is not None and not allocation.meets(limits):
            self._new_scorer = self._new_scorer or self._prepare_scorer()
            allocation.remove_cheapest(
                self._new_scorer(), limits, self._span("choosing", 0.25, 0.3)
            )
        return allocation.removed

    def _prepare_scorer(self) -> Callable[[], Scorer]:
        channels, progress = self.channels, self._span("calibrating", 0, 0.25)
        if self._calibration is None:
            return partial(deepcopy, score_by_magnitude(channels))
        self._context.reporter.log(f"calibrating on {len(self._calibration)} training images")
        if self.method == "taylor":
            return partial(deepcopy, score_by_taylor(channels, self._calibration, progress))
        blocks = measure_curvature(channels, self._calibration.fewer(0.5), progress)
        return partial(ObsImportance, blocks, channels.count)

    def _span(self, phase: str, start: float, end: float) -> Callable[[float], None]:
        return Span(self._context.reporter, phase, start, end).report
