"""The `compress` step for a decoder: a type for each matrix, and cuts where types are not enough.

Every trial is a plan of ordinary steps, scored on the holdout in the target's runtime.
"""

import json
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from secateur.language.allocation import Limit, allocate, bytes_in
from secateur.language.budgets import BudgetMeter, guessed_losses
from secateur.language.context import LanguageContext
from secateur.language.cuts import Cut, idle_layers, outline
from secateur.language.decoder import Types
from secateur.language.delivery import interrupted
from secateur.language.distillation import steps_in_epoch
from secateur.language.grids import FLOAT
from secateur.language.model import LanguageModel
from secateur.language.pruning import alignment, drop_step, prune_step
from secateur.language.quantization import plain_types, step_for
from secateur.language.scoring import Judge, TokenScores
from secateur.language.sensitivity import Losses, expected_losses
from secateur.language.timing import QUICK, time_requests
from secateur.spec.base import Plan, StepSpec
from secateur.spec.compression import Candidate, Compress, CompressResult
from secateur.spec.errors import InvalidRequestError
from secateur.spec.pruning import Budget
from secateur.spec.training import Distill

RunStep = Callable[[LanguageModel, Any, LanguageContext], tuple[LanguageModel, Any]]
Steps = tuple[StepSpec, ...]

_SHARES = np.arange(15, 1, -1) / 16  # of a width or of the layers, that a cut may leave
_SIZES = 15  # that a `max_drop` chooses among, in four trials
_SOUND_KL = 0.05
"""Below this no cut is tried, since even the mildest loses more."""
_RECOVERABLE = 2.0  # distilling is not expected to divide a cut's KL by more
_EPOCHS = 4
_CONFIDENCE = 0.8
_RECIPES = {"drop_blocks": "blocks"}


class _Built(NamedTuple):
    model: LanguageModel
    plan: Plan


@dataclass(frozen=True)
class _Trial:
    steps: Steps
    candidate: Candidate

    @property
    def kl(self) -> float:
        return self.candidate.divergence or 0.0


def compress(
    model: LanguageModel, step: Compress, context: LanguageContext, run_step: RunStep
) -> tuple[LanguageModel, CompressResult]:
    search = _Search(model, step, context, run_step)
    try:
        chosen = search.within_budget(step.budget) if step.budget else search.within_drop()
    except KeyboardInterrupt as interrupt:
        if search.best and (built := search.built.get(_key(search.best.steps))):
            raise interrupted(built.model) from interrupt
        raise
    made = search.build(chosen.steps).model
    context.reporter.offer(0, made)
    return made, CompressResult(
        plan=chosen.candidate.plan,
        split=context.corpus.holdout_split,
        images=len(context.corpus.holdout),
        confidence=search.confidence,
        chosen=chosen.candidate,
        frontier=(chosen.candidate,),
        tried=tuple(trial.candidate for trial in search.trials),
        unused=search.unused,
    )


class _Search:
    def __init__(
        self, given: LanguageModel, step: Compress, context: LanguageContext, run_step: RunStep
    ) -> None:
        self.given, self.model, self.step, self.run_step = given, given.in_float(), step, run_step
        self.confidence = step.confidence or _CONFIDENCE
        self.trials: list[_Trial] = []
        self.best: _Trial | None = None
        self.unused: dict[str, str] = {}
        self.built = {_key(()): _Built(self.model, ())}
        self._context = context
        self._began = time.monotonic() - (context.recall("seconds") or 0)
        self._pace: float = context.recall("pace") or 0.0
        """The seconds of the longest pass through the layers."""

    def within_budget(self, budget: Budget) -> _Trial:
        """Types alone, then the mildest cut of each kind, and the best of those distilled."""
        meter = BudgetMeter(budget, self.given, self.context)
        plain = self.best = self._rounded_within(meter, (), None)
        if plain and plain.kl < _SOUND_KL:
            self._note_plain_wins("it loses so little that no cut was tried")
            return plain
        cuts: list[tuple[float, str, Steps, Types]] = []
        for kind, ladder in self._ladders.items():
            if (plain or cuts) and not self._has_time(passes=2):
                self.unused[kind] = "the search ended before it was tried"
            elif found := self.context.once(f"cut {kind}", partial(self._mildest, meter, ladder)):
                steps = self._steps_for(ladder[found["place"]])
                kl = self.context.once(f"kl {kind}", partial(self._divergence, steps))
                self.context.reporter.log(f"cutting {kind} meets the budget at a KL of {kl:.3g}")
                self.unused[kind] = f"the mildest cut that meets the budget has a KL of {kl:.3g}"
                cuts.append((kl, kind, steps, found["types"]))
                self._forget_all_but(min(cuts)[2])
            else:
                self.unused[kind] = "it saves too little"
        if cuts:
            kl, kind, steps, types = min(cuts)
            if plain is None or kl < _RECOVERABLE * plain.kl:
                trial = self._rounded_within(meter, (*steps, *self._recovery()), types)
                self.best = min(filter(None, (plain, trial)), key=lambda each: each.kl)
        if self.best is None:
            raise meter.refusal(self._least(), "ask for less")
        if self.best is plain:
            self._note_plain_wins("no cut that was tried loses less")
        else:
            del self.unused[kind]
        return self.best

    def within_drop(self) -> _Trial:
        """The smallest model that keeps to `max_drop`, by bisection. Bytes bound generation."""
        assert self.step.max_drop is not None
        ladder, passed = list(self._by_falling_size()), [self._trial(())]
        low, high = 0, len(ladder)
        while low < high and (len(self.trials) < 2 or self._has_time(passes=1)):
            middle = (low + high) // 2 if len(self.trials) > 1 else 0  # the first is quick and safe
            trial = self._trial(ladder[middle]())
            if trial.candidate.interval[1] <= self.step.max_drop:
                passed, self.best, low = [*passed, trial], trial, middle + 1
            else:
                high = middle
            self._forget_all_but(passed[-1].steps)
        if low < high:
            self.context.reporter.warn(
                f"the search was cut short at {self.step.minutes:g} minutes; allow more `minutes`"
            )
        while len(passed) > 1 and self._is_refuted(passed[-1], self.step.max_drop):
            passed.pop()
        return passed[-1]

    def build(self, steps: Steps) -> _Built:
        if (key := _key(steps)) not in self.built:
            before, began = self.build(steps[:-1]), time.monotonic()
            model, result = self.run_step(before.model, steps[-1], replace(self.context, scope=key))
            self.built[key] = _Built(model, before.plan + (result.plan or (steps[-1].plain(),)))
            if not isinstance(steps[-1], Distill):
                self._pace = self.context.keep("pace", max(self._pace, time.monotonic() - began))
            self.context.keep("seconds", time.monotonic() - self._began)
        return self.built[key]

    @property
    def context(self) -> LanguageContext:
        """Its progress stands where the clock does."""
        share = min(0.99, (time.monotonic() - self._began) / (60 * self.step.minutes))
        return self._context.part(share, share)

    @property
    def _seconds_left(self) -> float:
        return 60 * self.step.minutes - (time.monotonic() - self._began)

    def _has_time(self, passes: int) -> bool:
        return self._seconds_left > (passes + 0.5) * self._pace

    @cached_property
    def _judge(self) -> tuple[Judge, TokenScores]:
        """With the input's own scores."""
        context = self.context
        judge = Judge(self.model, context.corpus.holdout, context.device, context.reporter)
        return judge, judge.score(self.model, context.reporter)

    def _divergence(self, steps: Steps) -> float:
        return self._judge[0].score(self.build(steps).model, self.context.reporter).value("kl")

    def _trial(self, steps: Steps) -> _Trial:
        found = self.context.once(
            f"trial {_key(steps)}", lambda: self._measured(steps).model_dump()
        )
        self.trials.append(trial := _Trial(steps, Candidate.model_validate(found)))
        recipe = ", ".join(trial.candidate.recipe) or "the input"
        self.context.reporter.log(f"{recipe}: KL {trial.kl:.3g}, drop {trial.candidate.drop:.3g}")
        return trial

    def _measured(self, steps: Steps) -> Candidate:
        (model, plan), context, (judge, before) = self.build(steps), self.context, self._judge
        scores = judge.score(model, context.reporter, context.runtime) if steps else before
        drop, low, high = scores.drop(before, context.metric, self.confidence)
        latency = (
            time_requests(self.given, model, context, QUICK).latency
            if context.runtime.installed
            else None
        )
        return Candidate(
            recipe=tuple(_RECIPES.get(step["type"], step["type"]) for step in plan),
            plan=list(plan),
            macs=model.macs,
            params=model.params,
            latency_ms=latency.after if latency else 0.0,
            speedup=1 / latency.ratio if latency else 1.0,
            score=scores.value(context.metric),
            drop=drop,
            interval=(low, high),
            divergence=scores.value("kl"),
        )

    def _is_refuted(self, trial: _Trial, max_drop: float) -> bool:
        """Whether the report's passages show beyond doubt that it loses too much."""
        context, model = self.context, self.build(trial.steps).model
        judge = Judge(self.model, context.corpus.scored(), context.device, context.reporter)
        before = judge.score(self.model, context.reporter)
        drop, low, _ = judge.score(model, context.reporter, context.runtime).drop(
            before, context.metric
        )
        if low > max_drop:
            context.reporter.warn(
                f"a smaller model kept to max_drop in the search, but lost {drop:.4f} on the "
                "report's samples. Those were used to reject it, and a safer one is delivered"
            )
        return low > max_drop

    def _losses(self, steps: Steps) -> Losses:
        def weighed() -> Losses:
            passages = self.context.corpus.calibration(self.step.images)
            return expected_losses(self.build(steps).model, passages, self.context)

        return self.context.once(f"losses {_key(steps)}", weighed)

    def _types_within(
        self, meter: BudgetMeter, model: LanguageModel, losses: Callable[[], Losses]
    ) -> Types | None:
        if self.step.int8:
            return meter.types_within(model, losses)
        return model.types if meter.is_met(model) else None

    def _rounded_within(
        self, meter: BudgetMeter, steps: Steps, known: Types | None
    ) -> _Trial | None:
        """`known` are types that meet the budget, in case the timing of better ones does not."""

        def chosen() -> Types | None:
            model = self.build(steps).model
            return self._types_within(meter, model, partial(self._losses, steps)) or known

        types = self.context.once(f"types {_key(steps)}", chosen)
        return None if types is None else self._trial(self._with_types(steps, types))

    def _with_types(self, steps: Steps, types: Types) -> Steps:
        if {*types.values()} == {FLOAT}:
            return steps
        return *steps, step_for(self.build(steps).model, types, self.step.images, self.context)

    def _by_falling_size(self) -> Iterator[Callable[[], Steps]]:
        """Each is worked out only if it is tried."""
        model, context = self.model, self.context
        if not self.step.int8:
            yield from (partial(self._steps_for, c) for c in next(iter(self._ladders.values()), ()))
            return
        yield partial(self._with_types, (), usual := plain_types(model, "int8", context))
        if not context.runtime.mixes_types:
            yield partial(self._with_types, (), plain_types(model, "int4", context))
            return
        cost = bytes_in(model)
        least = sum(cost(name, context.runtime.types_for(model, name)[0]) for name in usual)

        def sized(most: float) -> Steps:
            return self._with_types((), allocate(self._losses(()), [Limit(cost, most)]) or usual)

        sizes = np.geomspace(sum(map(cost, usual, usual.values())), least + 1, _SIZES + 1)
        yield from (partial(sized, most) for most in sizes[1:])

    @cached_property
    def _ladders(self) -> dict[str, list[Cut]]:
        """For each kind of cut and for all together, those that load, the mildest first."""
        shape, context = self.model.architecture, self.context
        whole, align = Cut.nothing(shape), alignment(shape, self.step.align)

        @cache
        def idlest() -> list[int]:
            passages = context.corpus.calibration(self.step.images)
            ranked = context.once("idle", lambda: idle_layers(self.model, passages, context.device))
            return [index for index in ranked if index]  # the first reads the embedding

        def narrowed(cut: Cut, share: float) -> Cut:
            return replace(cut, mlp_width=max(align, int(share * shape.mlp_width) // align * align))

        def shortened(cut: Cut, share: float) -> Cut:
            going = idlest()[: round((1 - share) * shape.layers)]
            return replace(cut, layers=tuple(n for n in whole.layers if n not in going))

        def with_fewer_heads(cut: Cut, share: float) -> Cut:
            return replace(cut, groups=max(1, round(share * shape.groups)))

        def deepened(moves: Sequence[Callable[[Cut, float], Cut]]) -> list[Cut]:
            cuts = [whole]
            for share in _SHARES.tolist():
                cut = cuts[-1]
                for move in moves:
                    cut = deeper if self._loads(deeper := move(cut, share)) else cut
                cuts.append(cut)
            return list(dict.fromkeys(cuts))[1:]

        kinds = {"channels": narrowed, "blocks": shortened, "heads": with_fewer_heads}
        barred = {*self.step.ruled_out, *["heads"] * ("channels" in self.step.ruled_out)}
        self.unused |= {kind: "`cuts` leaves it out" for kind in kinds if kind in barred}
        ladders = {kind: deepened([move]) for kind, move in kinds.items() if kind not in barred}
        self.unused |= {
            k: "the target loads no such cut" for k, cuts in ladders.items() if not cuts
        }
        ladders = {kind: cuts for kind, cuts in ladders.items() if cuts}
        if len(ladders) > 1:
            ladders = {"all kinds": deepened([kinds[kind] for kind in ladders]), **ladders}
        return ladders

    def _loads(self, cut: Cut) -> bool:
        try:
            cut.of(self.model.architecture)
        except InvalidRequestError:
            return False
        return True

    def _mildest(self, meter: BudgetMeter, ladder: list[Cut]) -> dict[str, Any] | None:
        """Its place on the ladder, and types with which it meets the budget."""

        @cache
        def types(place: int) -> Types | None:
            model = outline(self.model, ladder[place])
            return self._types_within(meter, model, partial(guessed_losses, model, self.context))

        place = bisect_left(range(len(ladder)), True, key=lambda place: types(place) is not None)
        return {"place": place, "types": types(place)} if place < len(ladder) else None

    def _steps_for(self, cut: Cut) -> Steps:
        whole, steps = Cut.nothing(self.model.architecture), list[StepSpec]()
        if cut.layers != whole.layers:
            steps.append(drop_step(self.model, cut, self.step.images))
        if replace(cut, layers=whole.layers) != whole:
            steps.append(prune_step(self.model, cut, self.step.images))
        return tuple(steps)

    def _recovery(self) -> Steps:
        """For the time that the rounding after it leaves."""
        minutes = self.context.once("minutes", lambda: (self._seconds_left - 2.5 * self._pace) / 60)
        epochs = _EPOCHS if self.step.epochs is None else self.step.epochs
        steps = round(epochs * steps_in_epoch(Distill(), self.context))
        return (Distill(minutes=minutes, steps=steps),) if minutes > 0 and steps else ()

    def _least(self) -> LanguageModel:
        ladder = next(iter(self._ladders.values()), [Cut.nothing(self.model.architecture)])
        model, able = outline(self.model, ladder[-1]), self.context.runtime.types_for
        return model.blank({n: able(model, n)[0] for n in model.matrices if self.step.int8})

    def _forget_all_but(self, steps: Steps) -> None:
        """Frees every model that is on the way neither to this one nor to the best."""
        plans = steps, self.best.steps if self.best else ()
        wanted = {_key(plan[:count]) for plan in plans for count in range(len(plan) + 1)}
        for key in self.built.keys() - wanted:
            del self.built[key]
            self._context.journal.forget(key)

    def _note_plain_wins(self, why: str) -> None:
        if self.best and self.best.steps:
            self.context.reporter.warn(f"Quantising alone wins: it meets the budget, and {why}.")


def _key(steps: Steps) -> str:
    return json.dumps([step.plain() for step in steps])
