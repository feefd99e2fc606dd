"""A budget's limits on a decoder, and the best types within them.

Size and speed depend on shapes and types alone. So they are measured on files of zeros, before
anything is calibrated.
"""

from collections.abc import Callable
from math import inf

from secateur.cost.turns import TimingPolicy
from secateur.language.allocation import TypeLimit, allocate, bytes_in
from secateur.language.context import LanguageContext
from secateur.language.grids import FLOAT, GRIDS
from secateur.language.model import LanguageModel
from secateur.language.quantization import PLAIN_TYPES, plain_types
from secateur.language.sensitivity import Losses
from secateur.language.timing import CAREFUL, QUICK, time_requests
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget

_RETIMINGS = 4
_SLACK = 0.01  # of the input's latency, given up each time that a choice proves too slow


class BudgetMeter:
    """Shares are of `given`, as it is deployed. Unless it `rounds`, all types are float."""

    def __init__(
        self,
        budget: Budget,
        given: LanguageModel,
        context: LanguageContext,
        *,
        rounds: bool = False,
    ) -> None:
        self._rounds = rounds
        self._budget, self._given, self._context = budget, given, context
        self._timed, self._bytes = "latency" in budget.metrics, context.runtime.size(given)
        self.most_bytes = min((budget.size or inf) * self._bytes, 1e6 * (budget.size_mb or inf))

    def is_met(self, model: LanguageModel) -> bool:
        fits = self._is_counted_met(model) and self._context.runtime.size(model) <= self.most_bytes
        return fits and not (self._timed and self._overrun(model) > 0)

    def types_within(
        self, model: LanguageModel, losses: Callable[[], Losses], *, rough: bool = False
    ) -> dict[str, str] | None:
        """The types that lose least and meet the budget. None if there are none.

        A `rough` answer goes by one quick timing, and what each type is known to cost.
        """
        context = self._context
        if not self._rounds:
            return model.types if self.is_met(model) else None
        if not self._is_counted_met(model):
            return None
        if not context.runtime.mixes_types or not (self._timed or self._budget.limits_size):
            plain = (plain_types(model, precision, context) for precision in PLAIN_TYPES)
            return next((types for types in plain if self.is_met(model.blank(types))), None)
        cost, usual = bytes_in(model), plain_types(model, "int8", context)
        limits = []
        if self._budget.limits_size:
            rest = context.runtime.size(model.blank(usual)) - sum(map(cost, usual, usual.values()))
            limits = [TypeLimit(cost, self.most_bytes - rest)]
            if allocate(guessed_losses(model, context), limits) is None:
                return None
        if not self._timed:
            return allocate(losses(), limits)

        rates, macs = context.once("rates", self._rates), model.multiplied

        def delay(name: str, kind: str) -> float:
            return macs[name] * rates.get(kind, 1.0)

        types, overrun = usual, self._overrun(model.blank(usual), QUICK)
        for attempt in range(_RETIMINGS):
            most = sum(map(delay, types, types.values())) - overrun - _SLACK * bool(attempt)
            if (found := allocate(losses(), [*limits, TypeLimit(delay, most)])) is None:
                return None
            if rough or (overrun := self._overrun(model.blank(types := found))) <= 0:
                return found
        return None

    def refusal(self, least: LanguageModel, advice: str) -> BudgetError:
        """`least` is the cheapest model that could be made."""
        given, size = self._given, self._context.runtime.size(least)
        reached = {
            "macs": least.macs / given.macs,
            "params": least.params / given.params,
            "size": size / self._bytes,
            "size_mb": size / 1e6,
        }
        if self._timed:
            latency = time_requests(given, least, self._context).latency
            reached |= {"latency": latency.ratio, "latency_ms": latency.after}
        nearest = ", ".join(f"{unit} {reached[unit]:.3g}" for unit in self._budget.limits())
        return BudgetError(f"the budget cannot be met: the nearest model has {nearest}; {advice}")

    def _is_counted_met(self, model: LanguageModel) -> bool:
        limits = self._budget.counted.items()
        return all(
            getattr(model, unit) <= most * getattr(self._given, unit) for unit, most in limits
        )

    def _overrun(self, model: LanguageModel, policy: TimingPolicy = CAREFUL) -> float:
        """By how much it is too slow, as a share of the input's latency."""
        latency = time_requests(self._given, model, self._context, policy).latency
        return latency.ratio - self._budget.share("latency", latency.before)

    def _rates(self) -> dict[str, float]:
        """What a weight of each type adds to the latency over one of Q8_0, in that same share.

        Fewer bits are not always faster: it depends on the kernels that the machine has.
        """
        model, context = self._given, self._context
        usual, macs = plain_types(model, "int8", context), model.multiplied
        plain = model.blank(usual)
        scale = time_requests(model, plain, context, QUICK).latency.ratio
        rates = {PLAIN_TYPES["int8"]: 0.0}
        for kind in [kind for kind in (*GRIDS, FLOAT) if kind not in rates]:
            able = [
                n for n in usual if kind in context.runtime.types_for(model, n) and usual[n] != kind
            ]
            if weights := sum(macs[name] for name in able):
                other = model.blank(usual | dict.fromkeys(able, kind))
                ratio = time_requests(plain, other, context, QUICK).latency.ratio
                rates[kind] = scale * (ratio - 1) / weights
        return {FLOAT: 0.0} | rates


def guessed_losses(model: LanguageModel, context: LanguageContext) -> Losses:
    """By the count of bits alone, for shapes that have no weights yet."""
    cost = bytes_in(model)
    return {
        name: {
            kind: shape.numel() * 4 ** (-8 * cost(name, kind) / shape.numel())
            for kind in context.runtime.types_for(model, name)
        }
        for name, shape in model.matrices.items()
    }
