"""The search for the most accurate model within a budget.

The user's model may know its training samples by heart, so accuracy on them says little.
Candidates are ranked by their divergence from it. The quick kinds of cut go first, to have
something to deliver; the slow ones and distillation then improve on that while time lasts.
"""

from collections.abc import Collection

from secateur.compress.allocation import Plan
from secateur.compress.candidates import Candidates, Entry
from secateur.compress.cuts import CUTS
from secateur.compress.cuts.base import Effort
from secateur.compress.planner import QUICK, SLOW, Draft, MissedError
from secateur.quantize.sizes import size_plans
from secateur.spec.errors import BudgetError

_ROUNDS = 2  # of the best mix: building one corrects the curves that chose it
_BUILDING_TIME = 0.6  # of what is left, for one plan; distilling needs the rest
_RETRIES = 4
_WORTH_MEASURING = 1.02  # a rough reading this far over its ceiling may yet be within the limit
_VERIFICATIONS = 3


class BudgetSearch:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates, self._deadline = candidates, candidates.deadline
        self._planner, self._meter = candidates.planner, candidates.meter
        self._tightening = 1.0  # grows when plans turn out dearer than their curves say
        self._interference = 1.0  # what the last mix diverged, over the sum of its curves
        self._attempted: list[tuple[object, Effort]] = []

    @property
    def best(self) -> Entry | None:
        """Only models that meet the budget are entered, apart from the input."""
        input_meets = min(self._meter.limits.values()) >= 1
        entries = self._candidates.entries
        allowed = (entry for entry in entries if entry.draft.recipe or input_meets)
        return min(allowed, key=lambda entry: entry.divergence, default=None)

    def search(self) -> None:
        planner, meter = self._planner, self._meter
        self._deadline.binding = self.best is not None
        if self.best and not self.best.draft.recipe:
            return
        aim = meter.ceilings[meter.units[0]]
        kinds = [*QUICK, *["int8"] * self._choose_precision()]
        for kind in kinds:
            # Time falls more slowly than work does.
            draft = planner.explore(kind, aim * (0.92 if meter.timed else 1))
            if draft and not self.best and meter.excess(draft.model) <= _WORTH_MEASURING:
                self._consider(draft)
            if not self.best:
                self._attempt(kinds, share=None)
        self._attempt(kinds, share=1)
        if not self.best:
            meter.check(planner.smallest([*kinds, *SLOW]))  # or refuse, with the closest cost

        if "int8" in self._plan(CUTS).levels:
            aim /= next(iter(planner.curves["int8"].trials.values())).shares[meter.units[0]]
        for kind in SLOW:
            planner.explore(kind, min(0.9, max(0.6, aim**0.25)))
            if not self.best:
                self._attempt(CUTS, share=None)
        if not self.best:  # the curves cannot tell whether the deepest cuts will do
            self._attempt_deepest()
        for _ in range(_ROUNDS):
            self._attempt(CUTS, _BUILDING_TIME)
        # Cuts can harm each other, so one kind alone may beat the mix.
        alone = [[kind, "int8"] for kind in planner.curves]
        self._attempt(min(alone, key=self._promise, default=[]), _BUILDING_TIME)
        self._distill()

    def _distill(self) -> None:
        """The first lesson is sized with caution. If it helps, a second takes the time left."""
        for _ in range(2):
            start = self.best
            if start and (draft := self._candidates.distilled(start, 0.85)):
                self._consider(draft)
            if self.best is start:
                return

    def _choose_precision(self) -> bool:
        """Whether to quantise: for speed to int8, and for size to as few bits as it takes."""
        candidates, meter = self._candidates, self._meter
        if meter.timed and candidates.may_quantize:
            return True
        if meter.most_bytes is None or not candidates.step.int8:
            return False
        target = candidates.context.bench.target
        plan, *_ = size_plans(candidates.dense, meter.most_bytes, target.precisions, target)
        self._planner.setting.precision = plan.precision or "int8"
        return plan.precision is not None

    def _plan(self, kinds: Collection[str]) -> Plan:
        return self._planner.allocation(kinds).within(self._limits)

    @property
    def _limits(self) -> dict[str, float]:
        return {unit: limit / self._tightening for unit, limit in self._meter.ceilings.items()}

    def _promise(self, kinds: Collection[str]) -> float:
        """The divergence to expect from the best plan of these kinds."""
        plan = self._plan(kinds)
        if plan.excess(self._limits) > 1:
            return float("inf")
        return plan.divergence * (self._interference if _is_mix(plan) else 1)

    def _attempt(self, kinds: Collection[str], share: float | None) -> None:
        """Build the best plan of these kinds, in this share of the time or at a trial's pace."""
        planner = self._planner
        for _ in range(_VERIFICATIONS if share and self._has_time_to_verify else 0):
            if self._promise(kinds) == float("inf") or planner.verify(self._plan(kinds)):
                break
        for _ in range(_RETRIES):
            if self._promise(kinds) >= (0.97 * self.best.divergence if self.best else float("inf")):
                return
            plan = self._plan(kinds)
            seconds = (share or 0) * self._deadline.left - self._candidates.entry_seconds
            effort = planner.effort_for(plan, seconds) if share else planner.trial_effort(plan)
            if effort is None or (plan.levels, effort) in self._attempted:
                return
            self._attempted.append((plan.levels, effort))
            self._deadline.log(f"building {' + '.join(plan.levels)}")
            try:
                if self._consider(draft := planner.build(plan, effort, land=True)):
                    self._note_interference(plan)
                    return
                self._tightening *= self._meter.excess(draft.model)
            except MissedError as missed:
                self._tightening *= missed.excess

    def _note_interference(self, plan: Plan) -> None:
        """After building a plan, which has corrected the curves of its kinds."""
        if _is_mix(plan):
            foreseen = max(self._plan(plan.levels).divergence, 1e-12)
            self._interference = max(1.0, self._candidates.entries[-1].divergence / foreseen)

    @property
    def _has_time_to_verify(self) -> bool:
        return self._deadline.left > 5 * self._planner.seconds(QUICK)

    def _attempt_deepest(self) -> None:
        """The last resort, which gives a model or raises a BudgetError."""
        planner, meter = self._planner, self._meter
        plan = planner.allocation().within(dict.fromkeys(meter.units, 1e-9))
        draft = planner.build(plan, planner.trial_effort(plan), land=False)
        meter.check(draft.model)
        self._enter(draft)

    def _consider(self, draft: Draft) -> bool:
        try:
            self._meter.check(draft.model)
        except BudgetError:
            return False
        self._enter(draft)
        return True

    def _enter(self, draft: Draft) -> None:
        self._candidates.enter(draft)
        self._deadline.binding = True


def _is_mix(plan: Plan) -> bool:
    return len(plan.levels.keys() - {"int8"}) > 1
