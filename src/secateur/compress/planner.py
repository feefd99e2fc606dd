"""Learning each kind's curve by trials, and building the mixes that the curves suggest."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from math import log
from typing import Any, NamedTuple

from secateur.compress.allocation import Allocation, Curve, Plan, Trial
from secateur.compress.cuts import CUTS
from secateur.compress.cuts.base import Cut, Effort, Setting
from secateur.compress.deadline import Deadline
from secateur.cost.macs import count_macs
from secateur.model.module import Model
from secateur.prune.resizing import InapplicableError

QUICK = ("resolution", "tokens")
"""The kinds that need no statistics, so that a trial costs one pass over the probe."""
SLOW = ("blocks", "channels", "ranks")

_MOST_IMAGES = 1024
_EFFORTS = (
    Effort(_MOST_IMAGES, passes=2),
    *map(Effort, (_MOST_IMAGES, 512, 256, 128, 64, 32)),
    Effort(32, repair=False),
)
_TRIAL_IMAGES = 256
_TRIAL_TIME = 0.12  # of the allowance, for one slow kind
_FULL_EFFORT = 0.75  # about what a repair with all the samples leaves of a hasty one's divergence
_NEAR = 0.2  # a trial speaks for the levels whose depth is within this share of its own
_LANDING_TRIES = 6
_FULL = 0.98  # a model that uses this much of its budget is not worth landing closer


class Stage(NamedTuple):
    kind: str
    share: float
    """Of the tightest unit, that is left after it."""
    change: str


@dataclass(frozen=True)
class Draft:
    model: Model
    recipe: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()


class MissedError(Exception):
    """A plan's last cut cannot go deep enough to meet the budget."""

    def __init__(self, excess: float) -> None:
        self.excess = excess


class Planner:
    def __init__(self, setting: Setting, deadline: Deadline, seconds_per_sample: float) -> None:
        self.setting, self._deadline, self._pace = setting, deadline, seconds_per_sample
        self.curves: dict[str, Curve] = {}
        self.unused: dict[str, str] = {str(k): why for k, why in setting.step.ruled_out.items()}
        """The kinds that have no curve, each with the reason."""
        self.hurried = False
        """Whether a trial or a plan was left out for want of time."""
        self._slowness = dict.fromkeys(CUTS, 1.0)  # seconds taken, over those foreseen
        # The latest of each kind, since the next plan often begins as the last one did.
        self._cuts: dict[str, Cut] = {}
        self._built: dict[str, tuple[Cut, float, Draft]] = {}

    def allocation(self, kinds: Collection[str] = CUTS) -> Allocation:
        curves = {kind: curve for kind, curve in self.curves.items() if kind in kinds}
        return Allocation(curves, self.setting.meter.units)

    def explore(self, kind: str, aim: float) -> Draft | None:
        """Start a kind's curve with a trial near `aim`, if it applies and there is time."""
        if kind in self.curves or kind in self.unused:
            return None
        deadline = self._deadline
        seconds = min(deadline.left / (3 if kind in SLOW else 1), _TRIAL_TIME * deadline.seconds)
        effort = self._effort([kind], seconds if kind in SLOW else deadline.left, _TRIAL_IMAGES)
        if effort is None and deadline.binding:
            self.unused[kind] = "there was too little time to try it; allow more `minutes`"
            self.hurried = True
            return None
        try:
            cut = self._cut(kind, self.setting.dense, effort or self._least_effort([kind]))
        except InapplicableError as reason:
            self.unused[kind] = str(reason)
            return None
        start = time.monotonic()
        deep_enough = next((level for level in cut.levels if level <= aim), cut.levels[-1])
        level = cut.nearest(aim) if cut.repairs else deep_enough
        draft = self._apply(kind, cut, level, Draft(cut.model))
        self._slowness[kind] *= (time.monotonic() - start) / self.seconds([kind], cut.effort)
        return draft

    def verify(self, plan: Plan) -> bool:
        """Try the plan's quick cuts where their curves are guesses. False if any was."""
        guessed = [
            (kind, level)
            for kind, level in plan.levels.items()
            if kind in QUICK
            and all(abs(log(tried) / log(level) - 1) > _NEAR for tried in self.curves[kind].trials)
        ]
        for kind, level in guessed:
            cut = self._cut(kind, self.setting.dense, _EFFORTS[0])
            self._apply(kind, cut, level, Draft(cut.model))
        return not guessed

    def effort_for(self, plan: Plan, seconds: float) -> Effort | None:
        """The most that fits into so many seconds; the least, while there is nothing to deliver."""
        # Slow kinds work on the model that a lower resolution has made cheaper.
        effort = self._effort(plan.levels, seconds, scale=plan.levels.get("resolution", 1))
        self.hurried |= effort is None
        return effort or (None if self._deadline.binding else self._least_effort(plan.levels))

    def trial_effort(self, plan: Plan) -> Effort:
        """With this, a plan of one slow kind reuses the statistics of its trial."""
        efforts = [self._cuts[kind].effort for kind in plan.levels if kind in self._cuts]
        return min(efforts, key=lambda effort: effort.images, default=_EFFORTS[-1])

    def build(self, plan: Plan, effort: Effort, *, land: bool) -> Draft:
        """With `land`, the last cut goes just as deep as it takes to meet the budget."""
        draft, kinds = Draft(self.setting.dense), [kind for kind in CUTS if kind in plan.levels]
        last = next((kind for kind in reversed(kinds) if kind != "int8"), None)
        for kind in kinds:
            try:
                cut = self._cut(kind, draft.model, effort)
            except InapplicableError:
                continue  # an earlier cut has taken all that it could
            level = cut.nearest(plan.levels[kind])
            if land and kind == last:
                level = self._land(cut, level, int8="int8" in kinds)
            draft = self._apply(kind, cut, level, draft)
        return draft

    def quantized(self, draft: Draft) -> Draft:
        cut = self._cut("int8", draft.model, _EFFORTS[0])
        return self._apply("int8", cut, cut.levels[0], draft)

    def smallest(self, kinds: Collection[str]) -> Model:
        """A sketch with each of these kinds at its deepest, unless that costs more."""
        model, meter = self.setting.dense, self.setting.meter
        for kind in (kind for kind in CUTS if kind in kinds and kind not in self.unused):
            try:
                smaller = CUTS[kind](model, self.setting, _EFFORTS[-1]).smallest()
            except InapplicableError:
                continue
            model = min(model, smaller, key=meter.excess)
            if meter.excess(model) <= 1:
                break
        return model

    def seconds(
        self, kinds: Collection[str], effort: Effort = _EFFORTS[0], scale: float = 1
    ) -> float:
        """About how long these kinds take to build, each with its probe and its timings."""
        dense, setting = self.setting.dense, self.setting
        per_mac = scale * self._pace / max(1, count_macs(dense))
        fixed = self._pace * len(setting.probe.split) + setting.meter.seconds
        return sum(
            self._slowness[k] * (CUTS[k].work(dense, effort) * per_mac + fixed) for k in kinds
        )

    def state_dict(self) -> dict[str, Any]:
        curves = {
            kind: (list(c.levels), [(x, dict(t.shares), t.divergence) for x, t in c.trials.items()])
            for kind, c in self.curves.items()
        }
        floats = list(self.setting.float_layers)
        return {"curves": curves, "slowness": self._slowness, "float_layers": floats}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._slowness, self.setting.float_layers = state["slowness"], state["float_layers"]
        for kind, (levels, trials) in state["curves"].items():
            self.curves[kind] = Curve(levels, {level: Trial(*rest) for level, *rest in trials})

    def _effort(
        self, kinds: Collection[str], seconds: float, images: int | None = None, scale: float = 1
    ) -> Effort | None:
        """With a cap on the `images`, it is for a trial, which is not refined."""
        efforts = [e for e in self._efforts(kinds) if not images or not e.passes]
        efforts = [replace(e, images=min(e.images, images or e.images)) for e in efforts]
        return next((e for e in efforts if self.seconds(kinds, e, scale) <= seconds), None)

    def _least_effort(self, kinds: Collection[str]) -> Effort:
        return self._efforts(kinds)[-1]

    def _efforts(self, kinds: Collection[str]) -> list[Effort]:
        """The greatest first. The user's `images` take the place of the usual most."""
        most = min(self.setting.step.images or _MOST_IMAGES, self.setting.probe.learnable)
        return [
            replace(e, images=most if e.images == _MOST_IMAGES else min(e.images, most))
            for e in _EFFORTS
            if e.repair or "blocks" in kinds
        ]

    def _cut(self, kind: str, model: Model, effort: Effort) -> Cut:
        known = self._cuts.get(kind)
        if known and known.model is model and (known.effort == effort or not known.repairs):
            return known
        if CUTS[kind].repairs:  # one set of statistics at a time, since they fill the memory
            for slow in SLOW:
                self._cuts.pop(slow, None)
                self._built.pop(slow, None)
        cut = self._cuts[kind] = CUTS[kind](model, self.setting, effort)
        return cut

    def _apply(self, kind: str, cut: Cut, level: float, draft: Draft) -> Draft:
        """Build one stage. Each is a trial too, and adds to its kind's curve."""
        if (built := self._built.get(kind)) and built[:2] == (cut, level):
            return built[2]
        meter, probe, model = self.setting.meter, self.setting.probe, cut.build(level)
        if model.quantization is None:
            model = probe.with_best_gain(model, cut.model)
        before, after = meter.shares(cut.model), meter.shares(model)
        # A quick kind's curve is kept free of what other cuts do to it, to stand for it alone.
        if cut.repairs or cut.model is self.setting.dense:
            shares = {unit: after[unit] / max(before[unit], 1e-9) for unit in after}
            divergence = probe.divergence(model, cut.model)
            hasty = cut.repairs and cut.effort != self._efforts([kind])[0]
            trial = Trial(shares, divergence * (_FULL_EFFORT if hasty else 1))
            self.curves.setdefault(kind, Curve(cut.levels)).trials[level] = trial
            self._deadline.log(
                f"{kind}: {cut.describe(level)}, which leaves {shares[meter.units[0]]:.3f} of the "
                f"{meter.units[0]} at a divergence of {divergence:.3g}"
            )
        name = self.setting.precision if kind == "int8" else kind
        stage = Stage(name, after[meter.units[0]], cut.describe(level))
        draft = Draft(model, (*draft.recipe, cut.recipe), (*draft.stages, stage))
        self._built[kind] = cut, level, draft
        return draft

    def forget(self, kind: str) -> None:
        """Drop what is known of a kind whose options have changed."""
        for known in (self.curves, self._cuts, self._built):
            known.pop(kind, None)

    def _land(self, cut: Cut, level: float, *, int8: bool) -> float:
        """The mildest level whose sketch is measured within the budget, by a bracketed search."""
        levels, meter = cut.levels, self.setting.meter
        misses, holds = -1, len(levels)  # places on the ladder
        for tries in range(_LANDING_TRIES):
            place = min(max(levels.index(level), misses + 1), holds - 1)
            sketch = cut.sketch(levels[place])
            sketch = self.setting.quantized_sketch(sketch) if int8 else sketch
            excess = meter.excess(sketch, careful=cut.repairs and meter.timed)
            misses, holds = (misses, place) if excess <= 1 else (place, holds)
            if holds - misses == 1 or _FULL <= excess <= 1:
                break
            # A level is an estimate that the hardware may ignore, so each try strides further.
            level = cut.nearest(levels[place] * (0.99 / excess) ** (1 + tries / 2))
        if holds == len(levels):
            raise MissedError(excess)
        return levels[holds]
