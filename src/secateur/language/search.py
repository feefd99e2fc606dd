"""The `compress` step for a decoder: a type for each matrix, and cuts where types are not enough.

Every trial is a plan of ordinary steps. Whatever the clock decides goes into the journal, so that a
resumed search takes the same path.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from secateur.language.allocation import TypeLimit, allocate, bytes_in
from secateur.language.budgets import BudgetMeter, guessed_losses
from secateur.language.context import LanguageContext
from secateur.language.cuts import DecoderCut, idle_layers, outline
from secateur.language.decoder import Types
from secateur.language.delivery import interrupted
from secateur.language.distillation import steps_in_epoch
from secateur.language.grids import FLOAT
from secateur.language.ladders import cut_ladders
from secateur.language.model import LanguageModel
from secateur.language.pruning import drop_step, prune_step
from secateur.language.quantization import plain_types, step_for
from secateur.language.scoring import DecoderScorer
from secateur.language.sensitivity import Losses, expected_losses
from secateur.language.trials import DecoderTrial, DecoderTrials, RunStep, Steps, key_of
from secateur.spec.base import StepSpec
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.pruning import Budget
from secateur.spec.training import Distill

_SIZES = 15  # that a `max_drop` chooses among, in four trials
_SOUND_KL = 0.05  # under which no cut is tried, since a mild one loses more
_RECOVERABLE = 2.0  # distilling is not expected to divide a cut's KL by more
_CUTTING = 0.5  # of the time, after which no further kind is tried and the best is distilled
_ROUNDING_PASSES = 2.5  # what weighing, rounding and scoring a model take, in passes of a cut
_EPOCHS = 4


def compress(
    model: LanguageModel, step: Compress, context: LanguageContext, run_step: RunStep
) -> tuple[LanguageModel, CompressResult]:
    search = _DecoderSearch(step, trials := DecoderTrials(model, step, context, run_step))
    try:
        chosen = search.within_budget(step.budget) if step.budget else search.within_drop()
    except KeyboardInterrupt as interrupt:
        if search.best and (built := trials.find(search.best.steps)):
            raise interrupted(built.model) from interrupt
        raise
    made = trials.build(chosen.steps).model
    context.reporter.offer(0, made)
    return made, CompressResult(
        plan=chosen.candidate.plan,
        split=context.corpus.holdout_split,
        images=len(context.corpus.holdout),
        confidence=trials.confidence,
        chosen=chosen.candidate,
        frontier=(chosen.candidate,),
        tried=tuple(trial.candidate for trial in trials.tried),
        unused=search.unused,
    )


class _TriedCut(NamedTuple):
    kl: float
    kind: str
    steps: Steps
    types: Types
    """Some with which it meets the budget."""


@dataclass
class _DecoderSearch:
    step: Compress
    trials: DecoderTrials
    best: DecoderTrial | None = None
    unused: dict[str, str] = field(default_factory=dict)

    @property
    def context(self) -> LanguageContext:
        return self.trials.context

    def within_budget(self, budget: Budget) -> DecoderTrial:
        """Types alone, and then the best of the cuts that meet it, distilled."""
        meter = BudgetMeter(budget, self.trials.given, self.context, rounds=self.step.int8)
        plain = self.best = self._rounded(meter, ())
        cut = None if plain and plain.kl < _SOUND_KL else self._best_cut(meter)
        if cut and (plain is None or cut.kl < _RECOVERABLE * plain.kl):
            trial = self._rounded(meter, (*cut.steps, *self._recovery()), cut.types)
            if trial and (plain is None or trial.kl < plain.kl):
                del self.unused[cut.kind]
                return trial
        if plain is None:
            raise meter.refusal(self._least(), "ask for less")
        if plain.steps:
            why = "no cut that was tried loses less" if cut else "no cut was worth trying"
            self.context.reporter.warn(f"Quantising alone wins: it meets the budget, and {why}.")
        return plain

    def within_drop(self) -> DecoderTrial:
        """The smallest model that keeps to `max_drop`, by bisection. Bytes bound generation."""
        trials, max_drop = self.trials, self.step.max_drop or 0.0
        ladder = list(self._by_falling_size())
        passed, low, high = [trials.attempt(())], 0, len(ladder)
        while low < high:
            first = len(trials.tried) == 1  # it is the mildest, which is quick and safe
            if not first and trials.seconds_left < _ROUNDING_PASSES / 2 * trials.pace:
                self.context.reporter.warn(
                    f"the search was cut short at {self.step.minutes:g} minutes; allow more "
                    "`minutes`"
                )
                break
            trial = trials.attempt(ladder[middle := 0 if first else (low + high) // 2]())
            if trial.candidate.interval[1] <= max_drop:
                passed, self.best, low = [*passed, trial], trial, middle + 1
            else:
                high = middle
            trials.forget_all_but(passed[-1].steps)
        while len(passed) > 1 and self._is_refuted(passed[-1], max_drop):
            passed.pop()
        return passed[-1]

    def _best_cut(self, meter: BudgetMeter) -> _TriedCut | None:
        """Of the mildest of each kind that meets the budget."""
        tried, kept = list[_TriedCut](), self.best.steps if self.best else ()
        for kind, ladder in self._ladders.items():
            is_late = self.trials.seconds_left < (1 - _CUTTING) * 60 * self.step.minutes
            if (self.best or tried) and self.context.once(f"late {kind}", partial(bool, is_late)):
                self.unused[kind] = "the search ended before it was tried"
            elif found := self.context.once(f"cut {kind}", partial(self._mildest, meter, ladder)):
                kl = self.trials.divergence(steps := self._steps_for(ladder[found[0]]))
                self.unused[kind] = f"the mildest cut that meets the budget has a KL of {kl:.3g}"
                self.context.reporter.log(f"{kind}: {self.unused[kind]}")
                tried.append(_TriedCut(kl, kind, steps, found[1]))
                self.trials.forget_all_but(kept, min(tried).steps)
            else:
                self.unused[kind] = "it saves too little"
        return min(tried, default=None)

    def _mildest(self, meter: BudgetMeter, ladder: list[DecoderCut]) -> tuple[int, Types] | None:
        """Its place on the ladder, and types with which it meets the budget."""

        def types(place: int, *, rough: bool) -> Types | None:
            model = outline(self.trials.model, ladder[place])
            losses = partial(guessed_losses, model, self.context)
            return meter.types_within(model, losses, rough=rough)

        places = range(len(ladder))
        first = bisect_left(places, True, key=lambda place: types(place, rough=True) is not None)
        return next(((n, found) for n in places[first:] if (found := types(n, rough=False))), None)

    def _rounded(
        self, meter: BudgetMeter, steps: Steps, known: Types | None = None
    ) -> DecoderTrial | None:
        """`known` types meet the budget, in case the timing of better ones does not."""

        def chosen() -> Types | None:
            model = self.trials.build(steps).model
            return meter.types_within(model, partial(self._losses, steps)) or known

        types = self.context.once(f"types {key_of(steps)}", chosen)
        return None if types is None else self.trials.attempt(self._with_types(steps, types))

    def _recovery(self) -> Steps:
        """For the time that the rounding after it leaves."""
        spare = self.trials.seconds_left - _ROUNDING_PASSES * self.trials.pace
        minutes = self.context.once("minutes", lambda: spare / 60)
        epochs = _EPOCHS if self.step.epochs is None else self.step.epochs
        steps = round(epochs * steps_in_epoch(Distill(), self.context))
        return (Distill(minutes=minutes, steps=steps),) if minutes > 0 and steps else ()

    def _by_falling_size(self) -> Iterator[Callable[[], Steps]]:
        """Each is worked out only if it is tried."""
        model, context = self.trials.model, self.context
        if not self.step.int8:
            yield from (partial(self._steps_for, cut) for cut in self._widest_ladder)
            return
        yield partial(self._with_types, (), usual := plain_types(model, "int8", context))
        if not context.runtime.mixes_types:
            yield partial(self._with_types, (), plain_types(model, "int4", context))
            return
        cost = bytes_in(model)
        least = sum(cost(name, context.runtime.types_for(model, name)[0]) for name in usual)

        def sized(most: float) -> Steps:
            return self._with_types(
                (), allocate(self._losses(()), [TypeLimit(cost, most)]) or usual
            )

        sizes = np.geomspace(sum(map(cost, usual, usual.values())), least + 1, _SIZES + 1)
        yield from (partial(sized, most) for most in sizes[1:])

    def _is_refuted(self, trial: DecoderTrial, max_drop: float) -> bool:
        """Whether the report's passages show beyond doubt that it loses too much."""
        context, dense = self.context, self.trials.model
        judge = DecoderScorer(dense, context.corpus.scored(), context.device, context.reporter)
        after = judge.score(self.trials.build(trial.steps).model, context.reporter, context.runtime)
        drop, low, _ = after.drop(judge.score(dense, context.reporter), context.metric)
        if low > max_drop:
            context.reporter.warn(
                f"a smaller model kept to max_drop in the search, but lost {drop:.4f} on the "
                "report's samples. Those were used to reject it, and a safer one is delivered"
            )
        return low > max_drop

    def _losses(self, steps: Steps) -> Losses:
        def weighed() -> Losses:
            passages = self.context.corpus.calibration(self.step.images)
            return expected_losses(self.trials.build(steps).model, passages, self.context)

        return self.context.once(f"losses {key_of(steps)}", weighed)

    def _with_types(self, steps: Steps, types: Types) -> Steps:
        if {*types.values()} == {FLOAT}:
            return steps
        model = self.trials.build(steps).model
        return *steps, step_for(model, types, self.step.images, self.context)

    def _steps_for(self, cut: DecoderCut) -> Steps:
        model, steps = self.trials.model, list[StepSpec]()
        whole = DecoderCut.nothing(model.architecture)
        if cut.layers != whole.layers:
            steps.append(drop_step(model, cut, self.step.images))
        if replace(cut, layers=whole.layers) != whole:
            steps.append(prune_step(model, cut, self.step.images))
        return tuple(steps)

    @cached_property
    def _ladders(self) -> dict[str, list[DecoderCut]]:
        model, context = self.trials.model, self.context

        def ranked() -> list[int]:
            return idle_layers(model, context.corpus.calibration(self.step.images), context.device)

        ranking = partial(context.once, "idle layers", ranked)
        ladders, unused = cut_ladders(model.architecture, self.step, ranking)
        self.unused |= unused
        return ladders

    @property
    def _widest_ladder(self) -> list[DecoderCut]:
        """That of all the kinds that are allowed."""
        return next(iter(self._ladders.values()), [])

    def _least(self) -> LanguageModel:
        model, able = self.trials.model, self.context.runtime.types_for
        model = outline(model, self._widest_ladder[-1]) if self._widest_ladder else model
        return model.blank({n: able(model, n)[0] for n in model.matrices if self.step.int8})
