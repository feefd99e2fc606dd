"""What models cost in the units of a search, as shares of the input model's cost."""

import time
from collections.abc import Callable
from math import ceil

from secateur.channels.profiler import Profiler
from secateur.context import Context
from secateur.cost.bench import ROUGH
from secateur.cost.budgets import BudgetCheck
from secateur.cost.fitting import CostModel
from secateur.cost.macs import count_macs, count_params
from secateur.decompose.ranks import MACS, PARAMS
from secateur.formats.fingerprint import shape_key
from secateur.model.module import Model
from secateur.quantize.sizes import file_size, size_limit
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget
from secateur.spec.speed import Comparison, Metric
from secateur.spec.trials import Shares

_COUNTS: dict[str, tuple[Callable[[Model], int], CostModel]] = {
    "macs": (count_macs, MACS),
    "params": (count_params, PARAMS),
    "size": (file_size, PARAMS),
}
_ROUGHNESS = 1.06  # a rough reading that is this close to its limit may be on the wrong side
_CARD_GROWTH = 1.015  # of a file, from its sketch to its delivery


class Meter:
    """Counts what can be counted, and measures each shape of model once.

    New weights cost the same, and a second reading could only lose a model to noise.
    """

    def __init__(self, dense: Model, budget: Budget, context: Context) -> None:
        self._dense, self._budget, self._bench = dense, budget, context.bench
        self._supplied = Profiler(dense, context).supplied
        self._check = BudgetCheck(dense, budget, context.bench, context.reporter, self._supplied)
        self._metrics: dict[Metric, None] = dict.fromkeys(("latency", *budget.metrics))
        start = time.monotonic()
        costs = {metric: self._cost(metric) for metric in self._metrics}
        self.seconds = time.monotonic() - start
        """About the most that a rough reading takes."""
        self.dense_ms = costs["latency"]
        limits = budget.counted | {m: budget.share(m, costs[m]) for m in budget.metrics}
        self.most_bytes = size_limit(dense, budget.size, budget.size_mb)
        if self.most_bytes is not None:
            limits["size"] = self.most_bytes / file_size(dense)
        self.limits = {unit: limits[unit] for unit in sorted(limits, key=limits.__getitem__)}
        self.units = list(self.limits)
        """The tightest first."""
        counted = (unit for unit in _COUNTS if unit != "size" or unit in limits)
        self.counts = {unit: max(1, _COUNTS[unit][0](dense)) for unit in counted}
        """Of the input model."""
        self._rough = {(_key(dense), metric): 1.0 for metric in self._metrics}
        self._careful: dict[object, list[Comparison]] = {}

    @property
    def timed(self) -> bool:
        """Whether the budget has a unit that must be measured."""
        return bool(self._budget.metrics)

    def prices(self, unit: str) -> CostModel:
        """A rough price of each piece of work, by which a kind of cut chooses where to cut."""
        supplied = {str(metric): prices for metric, prices in self._supplied.items()}
        return _COUNTS[unit][1] if unit in _COUNTS else supplied.get(unit, CostModel())

    def shares(self, model: Model, *, careful: bool = False) -> Shares:
        """In every unit. With `careful`, the budget's are measured well enough to decide it."""
        if careful:
            self._read(model)
        return {unit: self._share(model, unit) for unit in (*self.counts, *self._metrics)}

    def excess(self, model: Model, *, decide: bool = False, margin: bool = False) -> float:
        """Its largest share as a multiple of that share's limit. Up to 1, it meets the budget.

        With `decide`, a close call is measured with care. The `margin` is for a second reading.
        """
        limits = dict(self.limits)
        if limits.get("size", 1) < 1:
            limits["size"] /= _CARD_GROWTH

        def excess() -> float:
            return max(self._share(model, unit) / limit for unit, limit in limits.items())

        if decide and 1 / _ROUGHNESS < excess() < _ROUGHNESS:
            readings = self._read(model)
            limits |= {r.metric: self._check.ceiling(r) for r in readings if margin}
        return excess()

    def check(self, model: Model) -> None:
        """Measure with care, and raise a BudgetError unless the model meets the budget."""
        counted = {unit: self._share(model, unit) for unit in self.units if unit in self.counts}
        if any(share > self.limits[unit] for unit, share in counted.items()):
            raise self.refusal(counted)
        if not self._check.holds(readings := self._read(model)):
            raise self._check.refuse(readings)

    def refusal(self, shares: Shares) -> BudgetError:
        """For the closest that a model came."""
        unit = max(self.limits.keys() & shares.keys(), key=lambda u: shares[u] / self.limits[u])
        megabytes = f" ({shares[unit] * self.counts[unit] / 1e6:.3g} MB)" if unit == "size" else ""
        return BudgetError(
            f"budget.{unit}: {self.limits[unit]:g} is out of reach; the smallest reachable is "
            f"{ceil(shares[unit] * 1e4) / 1e4:g}{megabytes}. Ask for at least that, lower "
            "`align`, or allow more `cuts`"
        )

    def _read(self, model: Model) -> list[Comparison]:
        if (key := _key(model)) not in self._careful:
            self._careful[key] = readings = self._check.read(model)
            self._rough |= {(key, reading.metric): reading.ratio for reading in readings}
        return self._careful[key]

    def _share(self, model: Model, unit: str) -> float:
        if (metric := next((m for m in self._metrics if m == unit), None)) is None:
            return _COUNTS[unit][0](model) / self.counts[unit]
        if estimate := self._supplied.get(metric):
            return estimate(model) / estimate(self._dense)
        if (key := (_key(model), metric)) not in self._rough:
            self._rough[key] = self._bench.compare(self._dense, model, metric, ROUGH).ratio
        return self._rough[key]

    def _cost(self, metric: Metric) -> float:
        if estimate := self._supplied.get(metric):
            return estimate(self._dense)
        return self._bench.compare(self._dense, self._dense, metric, ROUGH).before


def _key(model: Model) -> object:
    """The same for two models that cost the same to run."""
    form = model.quantization
    rounded = form and (form.precision, frozenset((n, w.limit) for n, w in form.weights.items()))
    return shape_key(model), rounded
