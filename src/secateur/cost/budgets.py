"""Meeting a measured budget: plan by an estimate, measure, correct the aim, and plan again."""

from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

from secateur.cost.bench import THOROUGH, Bench, as_level, cost_alike
from secateur.cost.landing import in_proportion, land
from secateur.model.module import Model
from secateur.spec.errors import BudgetError, NoiseError
from secateur.spec.events import Reporter
from secateur.spec.pruning import Budget
from secateur.spec.speed import UNITS, Comparison, Metric

Plan = TypeVar("Plan")
Shares = Mapping[Metric, float]
"""Costs, as shares of the input model's."""

_MARGIN = 0.01  # the least that a plan stays below its budget, since no two timings are alike
_LEVELS = tuple(0.99**step for step in range(1000))
_BUILDS = 3
_NOISY, _HOPELESS = 0.04, 0.12  # relative errors of a reading: measure again, and give up


class Plannable(Protocol[Plan]):
    """What a method offers to a `BudgetSearch`. Its estimates need only be monotonic in cost."""

    def plan(self, aims: Shares) -> Plan:
        """The best plan whose estimates are within `aims`, or else the cheapest there is."""

    def cheapest(self) -> Plan:
        """A plan of minimal cost. It should be quick to find."""

    def estimate(self, plan: Plan, metric: Metric) -> float: ...

    def sketch(self, plan: Plan) -> Model:
        """A model with the plan's shapes. Its weights do not matter."""

    def build(self, plan: Plan) -> Model: ...


class BudgetCheck:
    """Checks a model against a budget, by measuring it or by a fit of supplied readings."""

    def __init__(
        self,
        before: Model,
        budget: Budget,
        bench: Bench,
        reporter: Reporter,
        supplied: Mapping[Metric, Callable[[Model], float]] | None = None,
    ) -> None:
        self.before, self.budget, self.reporter = before, budget, reporter
        self._bench, self._supplied = bench, supplied or {}

    def read(self, after: Model) -> list[Comparison]:
        readings = [self._read(after, metric) for metric in self.budget.metrics]
        for reading in readings:
            self.reporter.log(describe_reading(reading))
        return readings

    def limit(self, reading: Comparison) -> float:
        return self.budget.share(reading.metric, reading.before)

    def ceiling(self, reading: Comparison) -> float:
        """The limit less a margin for noise, so that a repeated measurement also meets it."""
        if self.limit(reading) >= 1:
            return self.limit(reading)  # which the input itself meets
        return self.limit(reading) / (1 + max(reading.error, _MARGIN) * reading.measured)

    def holds(self, readings: list[Comparison]) -> bool:
        return all(reading.ratio <= self.limit(reading) for reading in readings)

    def excess(self, readings: list[Comparison]) -> float:
        """The largest cost as a multiple of its ceiling."""
        return max(reading.ratio / self.ceiling(reading) for reading in readings)

    def refuse(self, readings: list[Comparison]) -> BudgetError:
        worst = max(readings, key=lambda reading: reading.ratio / self.limit(reading))
        limits = self.budget.limits()
        unit = (
            worst.metric if limits.get(worst.metric) == self.limit(worst) else UNITS[worst.metric]
        )
        return BudgetError(
            f"budget.{unit}: {limits[unit]:g} is out of reach; the closest model has "
            f"{describe_reading(worst)}. Ask for at least that, lower `align`, or let the "
            "step change more"
        )

    def _read(self, after: Model, metric: Metric) -> Comparison:
        if estimate := self._supplied.get(metric):
            self.reporter.warn(
                f"the {metric} budget is met by a fit of the supplied readings, not by a "
                "measurement; measure the result on the device to confirm it"
            )
            return _estimated(metric, estimate(self.before), estimate(after))
        reading = self._bench.compare(self.before, after, metric)
        if cost_alike(self.before, after):
            return as_level(reading)
        if reading.error > _NOISY and self._too_close_to_call(reading):
            reading = self._bench.compare(self.before, after, metric, THOROUGH)
        if reading.error > _HOPELESS and self._too_close_to_call(reading):
            raise NoiseError(
                f"this machine is too noisy to decide the budget: {reading.rounds} rounds gave "
                f"{describe_reading(reading)}. Stop its other work, or raise "
                "SECATEUR_TIMING_SECONDS"
            )
        if reading.error > _NOISY and self._too_close_to_call(reading):
            self.reporter.warn(
                f"{metric} is noisy on this machine, so the model is smaller than it might be"
            )
        return reading

    def _too_close_to_call(self, reading: Comparison) -> bool:
        return abs(reading.ratio - self.limit(reading)) < 2 * reading.error * reading.ratio


class BudgetSearch(Generic[Plan]):
    """The search for a plan that measures within budget."""

    def __init__(self, planner: Plannable[Plan], check: BudgetCheck) -> None:
        self._planner, self._check = planner, check
        self._excess: dict[tuple[float, ...], float] = {}  # widths go in steps, so plans repeat

    def run(self) -> tuple[Plan, Model, list[Comparison]]:
        """Return a plan, the model built from it, and that model's readings, all within budget."""
        for _ in range(_BUILDS):
            plan = self.settle()
            model = self._planner.build(plan)
            if self._check.holds(readings := self._check.read(model)):
                return plan, model, readings
            self._excess[self._estimates(plan)] = self._check.excess(readings)
        raise self._check.refuse(readings)

    def settle(self) -> Plan:
        """The least compressed plan whose sketch was measured within the budget."""
        planner, check = self._planner, self._check
        cheapest = planner.cheapest()
        readings = check.read(planner.sketch(cheapest))
        # A tiny model may be no faster for being cut, and still meet a budget as it is.
        if any(min(reading.ratio, 1) > check.limit(reading) for reading in readings):
            raise check.refuse(readings)
        limits = {reading.metric: check.ceiling(reading) for reading in readings}
        plans: dict[float, Plan] = {}

        def excess(level: float) -> float:
            plans[level] = planner.plan(in_proportion(limits, level))
            if (key := self._estimates(plans[level])) not in self._excess:
                self._excess[key] = check.excess(check.read(planner.sketch(plans[level])))
            return self._excess[key]

        return plans[land(_LEVELS, min(limits.values()), excess)]

    def _estimates(self, plan: Plan) -> tuple[float, ...]:
        return tuple(self._planner.estimate(plan, metric) for metric in self._check.budget.metrics)


def describe_reading(reading: Comparison) -> str:
    unit = "ms" if reading.metric == "latency" else "mJ"
    how = f"measured to ±{reading.error:.1%}" if reading.measured else "estimated"
    return (
        f"{reading.metric} {reading.ratio:.3f} of the input's ({reading.after:.4g} {unit}, {how})"
    )


def _estimated(metric: Metric, before: float, after: float) -> Comparison:
    return Comparison(
        metric=metric,
        before=before,
        after=after,
        before_spread=0,
        after_spread=0,
        ratio=after / before,
        error=0,
        rounds=0,
        measured=False,
    )
