"""The search for the fastest model within a drop in accuracy.

Cheap means come first: int8, then pruning with no training, then factors. The time that is left
goes to distilling, which lets the pruning go further.
"""

from math import sqrt

from secateur.compress.candidates import CandidateBuilder, Draft, Entry
from secateur.prune.measured import CutPlanner
from secateur.quantize.quantizer import Quantizer
from secateur.spec.pruning import Budget

_ONE_SHOTS, _ONE_SHOT_TIME = 5, 0.45
_LESSONS = 3
_STRIDE, _SHORT_STRIDE = 0.6, 0.8  # from one share of the latency to the next one down
_RESOLUTION = 1.08
_FACTORED = Budget(latency=0.85)


def within_drop(builder: CandidateBuilder, entry: Entry) -> bool:
    step, candidate = builder.step, entry.candidate
    assert step.max_drop is not None
    bound = candidate.interval[1] if step.confidence else candidate.drop
    return max(candidate.drop, bound) <= step.max_drop


class MaxDropSearch:
    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder = builder
        self._floats: list[str] | None = None  # the layers that int8 spares; None for no int8
        self._drafts = {1.0: Draft(builder.dense)}  # by their estimated share of the latency
        self._judged = {1.0}  # those shares that have been tried with no training
        self._good = 1.0
        self._planner = CutPlanner(builder.pruner, Budget(latency=1.0), builder.context)

    @property
    def best(self) -> Entry:
        allowed = (entry for entry in self._builder.entries if within_drop(self._builder, entry))
        return max(allowed, key=lambda entry: entry.candidate.speedup)

    def search(self) -> None:
        builder = self._builder
        builder.enter(self._drafts[1])
        if builder.may_quantize:
            self._try_int8()
        builder.deadline.binding = True
        bad = self._bisect(_STRIDE, _STRIDE, _ONE_SHOTS, trained=False)
        worth_trying = builder.step.decompose and builder.deadline.spent < _ONE_SHOT_TIME
        if worth_trying and (draft := builder.decomposed(self._drafts[self._good], _FACTORED)):
            self._enter(draft)
        # The draft that failed by least is at hand, unless it would gain too little.
        first = bad if 0 < bad < 0.9 * self._good else _SHORT_STRIDE * self._good
        self._bisect(first, _SHORT_STRIDE, _LESSONS, trained=True)

    def _try_int8(self) -> None:
        """Settle, on the input model, whether the candidates are to be int8 and in which layers."""
        builder, dense = self._builder, self._drafts[1]
        assert builder.step.max_drop is not None
        quantizer = Quantizer(builder.dense, builder.context)
        floats: list[str] = []
        entry = builder.enter(dense.then("quantize", quantizer.convert()))
        tolerance = builder.step.max_drop / 2  # the other half is for pruning
        if entry.candidate.drop > tolerance and quantizer.expected_drop(entry.model) > tolerance:
            model, spared, _ = quantizer.spare([], tolerance)
            careful = builder.enter(dense.then("quantize", model))
            keeps_speed = careful.candidate.speedup > 0.85 * entry.candidate.speedup
            if keeps_speed or not within_drop(builder, entry):
                entry, floats = careful, spared
        if within_drop(builder, entry) and entry.candidate.speedup > 1:
            self._floats = floats

    def _bisect(self, aim: float, stride: float, tries: int, *, trained: bool) -> float:
        """Stride down until a candidate fails, then close in. Gives the largest failing share."""
        builder, bad, seen = self._builder, 0.0, {self._good}
        for left in range(tries, 0, -1):
            share = self._prune(aim, seen)
            if share is None:
                break
            seen.add(share)
            taught = builder.distilled(self._drafts[share], 0.75 / left) if trained else None
            if taught is None and share in self._judged:
                break
            self._judged.add(share)
            entry = self._enter(taught or self._drafts[share])
            if within_drop(builder, entry):
                self._good = min(self._good, share)
                # The limit lies inside this one's interval, so a long stride would be wasted.
                if entry.candidate.interval[1] > (builder.step.max_drop or 0):
                    stride = _SHORT_STRIDE
            else:
                bad = max(bad, share)
            late = not trained and builder.deadline.spent > _ONE_SHOT_TIME
            if late or self._good < _RESOLUTION * bad:
                break
            aim = sqrt(self._good * bad) if bad else self._good * stride
        return bad

    def _prune(self, aim: float, seen: set[float]) -> float | None:
        """The share of a pruned draft near `aim`, unless the widths allow no new one."""
        if aim not in self._drafts:
            plan = self._planner.plan({"latency": aim})
            aim = self._planner.estimate(plan, "latency")
            if aim not in self._drafts:
                self._drafts[aim] = self._drafts[1].then("prune", self._planner.build(plan))
        return None if aim in seen else aim

    def _enter(self, draft: Draft) -> Entry:
        if self._floats is not None:
            draft = self._builder.quantized(draft, self._floats)
        return self._builder.enter(draft)
