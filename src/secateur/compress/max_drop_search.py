"""The search for the fastest model within a drop in score.

It bisects on divergence, and builds the fastest mix of cuts for each. Cheap means come first: int8,
then the quick kinds of cut, then the slow ones. The time that is left goes to distilling the
candidate that failed by least.
"""

from math import sqrt

from secateur.compress.candidates import Candidates, Entry
from secateur.compress.planner import QUICK, SLOW, Draft
from secateur.quantize.quantizer import Quantizer

_FIRST_AIM, _TRIAL_AIM = 0.65, 0.85  # shares of the latency, for the quick kinds and the slow ones
_QUICK_TRIES, _TRIES, _LESSONS = 3, 4, 2
_SPARING_IMAGES, _SPARING_COST = 32, 10  # the cost as a multiple of one quantisation
_WORTHWHILE = 1.04  # the least gain in speed that is worth a candidate


class MaxDropSearch:
    def __init__(self, candidates: Candidates, max_drop: float) -> None:
        self._candidates, self._planner, self._max_drop = candidates, candidates.planner, max_drop
        self._int8 = False
        self._attempted: list[object] = []

    @property
    def best(self) -> Entry:
        allowed = filter(self._passes, self._candidates.entries)
        return max(allowed, key=lambda entry: entry.candidate.speedup)

    def search(self) -> None:
        candidates, planner = self._candidates, self._planner
        if candidates.may_quantize:
            self._settle_int8()
        candidates.deadline.binding = True
        for kind in QUICK:
            planner.explore(kind, _FIRST_AIM)
        self._bisect(_QUICK_TRIES)
        for kind in SLOW:
            planner.explore(kind, _TRIAL_AIM)
        self._bisect(_TRIES)
        for left in range(_LESSONS, 0, -1):
            missed = self._nearest_miss()
            if missed is None or not (draft := candidates.distilled(missed, 0.85 / left)):
                return
            if not self._passes(candidates.enter(draft)):
                return

    def _passes(self, entry: Entry) -> bool:
        candidate = entry.candidate
        bound = candidate.interval[1] if self._candidates.step.confidence else candidate.drop
        return max(candidate.drop, bound) <= self._max_drop

    def _settle_int8(self) -> None:
        """Settle, on the input model, whether the candidates are to be int8 and in which layers."""
        candidates, planner = self._candidates, self._planner
        if not self._int8_alone():
            entry = candidates.enter(planner.quantized(Draft(candidates.dense)))
            candidates.deadline.binding = True
            if entry.candidate.drop > self._max_drop / 2:  # the other half is for the cuts
                self._spare_layers(entry)
        # Some processors gain nothing by it, and every candidate would pay in time and accuracy.
        faster = (e for e in self._int8_alone() if e.candidate.speedup > _WORTHWHILE)
        self._int8 = any(map(self._passes, faster))

    def _int8_alone(self) -> list[Entry]:
        return [entry for entry in self._candidates.entries if entry.draft.recipe == ("quantize",)]

    def _spare_layers(self, plain: Entry) -> None:
        candidates, planner = self._candidates, self._planner
        if candidates.deadline.left < _SPARING_COST * planner.seconds(["int8"]):
            return
        quantizer = Quantizer(candidates.dense, candidates.context, _SPARING_IMAGES)
        tolerance = self._max_drop / 2
        if quantizer.expected_drop(plain.draft.model) <= tolerance:
            return
        planner.setting.float_layers = quantizer.spare([], tolerance)[1]
        planner.forget("int8")
        careful = candidates.enter(planner.quantized(Draft(candidates.dense)))
        if careful.candidate.speedup < 0.85 * plain.candidate.speedup and self._passes(plain):
            planner.setting.float_layers = []

    def _bisect(self, tries: int) -> None:
        candidates, planner = self._candidates, self._planner
        for left in range(tries, 0, -1):
            allocation = planner.allocation([*QUICK, *SLOW])
            aim = self._next_divergence() or allocation.within({"latency": _FIRST_AIM}).divergence
            plan = allocation.cheapest(aim)
            if not planner.verify(plan):
                plan = planner.allocation([*QUICK, *SLOW]).cheapest(aim)
            if _WORTHWHILE * plan.shares["latency"] > _float_share(self.best.draft):
                return
            afterwards = candidates.entry_seconds + planner.seconds(["int8"] * self._int8)
            afterwards *= plan.shares["latency"]
            # All that is left, if it takes that to build anything.
            seconds = [candidates.deadline.left / n - afterwards for n in (min(left, 2), 1)]
            effort = planner.effort_for(plan, seconds[0]) or planner.effort_for(plan, seconds[1])
            if effort is None or plan.levels in self._attempted:
                return
            self._attempted.append(plan.levels)
            draft = planner.build(plan, effort, land=False)
            candidates.enter(planner.quantized(draft) if self._int8 else draft)

    def _next_divergence(self) -> float | None:
        """For the cuts to cause, on top of int8's: between those that passed and that failed."""
        base = self._int8_alone()[-1].divergence if self._int8 else 0.0
        entries = [e for e in self._candidates.entries if _float_share(e.draft) < 1]
        good = max(filter(self._passes, entries), key=_divergence, default=None)
        bad = min((e for e in entries if not self._passes(e)), key=_divergence, default=None)
        if good and bad and good.divergence < bad.divergence:
            aim = sqrt(good.divergence * bad.divergence)
        elif nearest := bad or good:
            # The drop grows about as the divergence does, but is too noisy to go by alone.
            ratio = self._max_drop / max(nearest.candidate.drop, 1e-9)
            low, high = (0.15, 0.7) if bad else (1.5, 4)
            aim = nearest.divergence * min(max(ratio, low), high)
        else:
            return None
        return max(aim - base, aim / 10)

    def _nearest_miss(self) -> Entry | None:
        least = _WORTHWHILE * self.best.candidate.speedup
        faster = (e for e in self._candidates.entries if e.candidate.speedup > least)
        return min(
            (e for e in faster if "distill" not in e.draft.recipe), key=_divergence, default=None
        )


def _divergence(entry: Entry) -> float:
    return entry.divergence


def _float_share(draft: Draft) -> float:
    """The share of the latency that its cuts leave, before int8."""
    return next((stage.share for stage in reversed(draft.stages) if stage.kind != "int8"), 1.0)
