"""What models cost in the units of a search, as shares of the input model's cost."""

import time
from collections.abc import Callable
from math import ceil, log

from secateur.compress.allocation import Shares
from secateur.context import Context
from secateur.cost.bench import ROUGH
from secateur.cost.macs import count_macs, count_params
from secateur.decompose.ranks import MACS, PARAMS
from secateur.formats.fingerprint import shape_key
from secateur.model.module import Model
from secateur.profiling.budgets import BudgetCheck
from secateur.profiling.fitting import CostModel
from secateur.profiling.profiler import Profiler
from secateur.quantize.sizes import file_size, size_limit
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget

_COUNTS: dict[str, tuple[Callable[[Model], int], CostModel]] = {
    "macs": (count_macs, MACS),
    "params": (count_params, PARAMS),
    "size": (file_size, PARAMS),
}
_MARGIN = 1.015  # a rough reading must be this far within its limit


class Meter:
    """Counts what can be counted, and times each shape of model once."""

    def __init__(self, dense: Model, budget: Budget, context: Context, check: BudgetCheck) -> None:
        self._dense, self._budget, self._bench, self._check = dense, budget, context.bench, check
        self._supplied = Profiler(dense, context).supplied
        start = time.monotonic()
        self.dense_ms = context.bench.compare(dense, dense, "latency", ROUGH).before
        self.seconds = time.monotonic() - start
        """About the most that a rough reading takes."""
        self.limits = dict(budget.counted)
        self.most_bytes = size_limit(dense, budget.size, budget.size_mb)
        if self.most_bytes is not None:
            self.limits["size"] = self.most_bytes / file_size(dense)
        self._dense_counts = {unit: max(1, _COUNTS[unit][0](dense)) for unit in self.limits}
        for metric in budget.metrics:
            before = self.dense_ms
            if metric in self._supplied:
                before = self._supplied[metric](dense)
            elif metric != "latency":
                before = context.bench.compare(dense, dense, metric, ROUGH).before
            self.limits[metric] = budget.share(metric, before)
        self.units = sorted(self.limits, key=self.limits.__getitem__)
        """The tightest first."""
        self._known = {(shape_key(dense), False): dict.fromkeys(self.units, 1.0)}
        self._held: set[object] = set()

    @property
    def ceilings(self) -> dict[str, float]:
        """The limits, less a margin for the noise of a measurement or the growth of a card."""
        noisy = {*self._budget.metrics, "size"} - set(self._supplied)
        return {u: x / _MARGIN if u in noisy and x < 1 else x for u, x in self.limits.items()}

    @property
    def timed(self) -> bool:
        """Whether the budget has a unit that must be measured."""
        return bool(self._budget.metrics)

    def prices(self, unit: str) -> CostModel:
        """A rough price of each piece of work, by which a kind of cut chooses where to cut."""
        supplied = {str(metric): prices for metric, prices in self._supplied.items()}
        return _COUNTS[unit][1] if unit in _COUNTS else supplied.get(unit, CostModel())

    def aims(self, level: float) -> dict[str, float]:
        """A level as a share for each unit. Looser units are asked for less, in proportion."""
        depths = {unit: -log(min(self.limits[unit], 0.999)) for unit in self.units}
        return {unit: level ** (depth / depths[self.units[0]]) for unit, depth in depths.items()}

    def shares(self, model: Model) -> Shares:
        if (key := (shape_key(model), _is_quantized(model))) not in self._known:
            self._known[key] = self._counted(model) | {
                metric: self._supplied[metric](model) / self._supplied[metric](self._dense)
                if metric in self._supplied
                else self._bench.compare(self._dense, model, metric, ROUGH).ratio
                for metric in self._budget.metrics
            }
        return self._known[key]

    def excess(self, model: Model, *, careful: bool = False) -> float:
        """Its largest share as a multiple of that share's ceiling. Up to 1, it meets the budget."""
        ceilings = self.ceilings
        if careful:
            readings = self._check.read(model)
            self._correct(model, {r.metric: r.ratio for r in readings})
            ceilings |= {r.metric: self._check.ceiling(r) for r in readings}
        return max(share / ceilings[unit] for unit, share in self.shares(model).items())

    def check(self, model: Model) -> None:
        """Measure with care, and raise a BudgetError unless the model meets the budget."""
        for unit, share in self._counted(model).items():
            if share > self.limits[unit]:
                megabytes = f" ({share * self._dense_counts[unit] / 1e6:.3g} MB)" * (unit == "size")
                raise BudgetError(
                    f"budget.{unit}: {self.limits[unit]:g} is out of reach; the smallest reachable "
                    f"is {ceil(share * 1e4) / 1e4:g}{megabytes}. Ask for at least that, lower "
                    "`align`, or allow more `cuts`"
                )
        # New weights cost the same, and a second reading could only lose the model to noise.
        if (key := (shape_key(model), _is_quantized(model))) in self._held:
            return
        readings = self._check.read(model)
        self._correct(model, {r.metric: r.ratio for r in readings})
        if not self._check.holds(readings):
            raise self._check.refuse(readings)
        self._held.add(key)

    def _correct(self, model: Model, measured: dict[str, float]) -> None:
        self._known[shape_key(model), _is_quantized(model)] = self._counted(model) | measured

    def _counted(self, model: Model) -> dict[str, float]:
        return {unit: _COUNTS[unit][0](model) / dense for unit, dense in self._dense_counts.items()}


def _is_quantized(model: Model) -> bool:
    return model.quantization is not None
