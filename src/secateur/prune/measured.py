"""Pruning to a budget of any unit. Latency and energy are planned by a fit, and then measured."""

from dataclasses import dataclass
from functools import partial

from secateur.channels.analysis import Channels, Units
from secateur.channels.costs import Cost, Counts
from secateur.channels.cutting import cut
from secateur.channels.profiler import polynomial
from secateur.channels.scope import Bounds
from secateur.context import Context
from secateur.cost.budgets import BudgetCheck, BudgetSearch, Shares
from secateur.cost.fitting import CostModel
from secateur.model.module import Model
from secateur.prune.allocation import Limit
from secateur.prune.pruner import Pruner, budget_limits, remaining_units
from secateur.spec.pruning import Budget, Widths
from secateur.spec.speed import Metric


@dataclass(frozen=True)
class Cut:
    channels: Channels
    """The analysis that numbers the units. A trial cut that fails leads to a new one."""
    removed: Units

    @property
    def counts(self) -> Counts:
        return remaining_units(self.channels, self.removed)


class CutPlanner:
    """Plans cuts for a `BudgetSearch`."""

    def __init__(self, pruner: Pruner, budget: Budget, context: Context) -> None:
        self._pruner, self._budget, self._context = pruner, budget, context
        self._fitted: dict[Metric, CostModel] = {}

    def search(self) -> BudgetSearch[Cut]:
        return BudgetSearch(self, self.budget_check())

    def budget_check(self) -> BudgetCheck:
        pruner, context = self._pruner, self._context
        supplied = pruner.profiler.supplied
        return BudgetCheck(
            pruner.channels.model, self._budget, context.bench, context.reporter, supplied
        )

    def plan(self, aims: Shares) -> Cut:
        removed = self._pruner.choose(partial(self.limits, aims))
        return Cut(self._pruner.channels, removed)

    def cheapest(self) -> Cut:
        self.limits({}, self._pruner.channels, self._pruner.bounds)  # or refuse the counted ones
        removed = self._pruner.choose_most()
        return Cut(self._pruner.channels, removed)

    def estimate(self, plan: Cut, metric: Metric) -> float:
        return self._cost(metric, plan.channels).share(plan.counts)

    def sketch(self, plan: Cut) -> Model:
        return cut(plan.channels, plan.removed)

    def build(self, plan: Cut) -> Model:
        return self._pruner.narrow(self.widths(plan), last=False)

    def widths(self, plan: Cut) -> Widths:
        return self._pruner.widths(plan.removed, plan.channels)

    def limits(self, aims: Shares, channels: Channels, bounds: Bounds) -> list[Limit]:
        limits = budget_limits(self._budget.counted, channels, bounds) or []
        for metric, aim in aims.items():
            cost = self._cost(metric, channels)
            limits.append(Limit(cost, max(aim * cost.dense, cost(bounds.floor))))
        return limits

    def _cost(self, metric: Metric, channels: Channels) -> Cost:
        if metric not in self._fitted:
            self._fitted[metric] = self._pruner.profiler.costs(metric, self._pruner.align)
        return polynomial(self._fitted[metric], channels)
