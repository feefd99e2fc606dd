"""Building and scoring the plans of a search on a decoder, each once, against the clock."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from secateur.language.context import LanguageContext
from secateur.language.model import LanguageModel
from secateur.language.scoring import DecoderScorer, TokenScores
from secateur.language.timing import QUICK, time_requests
from secateur.spec.base import Plan, StepSpec
from secateur.spec.compression import Candidate, Compress
from secateur.spec.trials import Design, Score, Trial, TrialLog

RunStep = Callable[[LanguageModel, Any, LanguageContext], tuple[LanguageModel, Any]]
Steps = tuple[StepSpec, ...]

_CONFIDENCE = 0.8  # of a drop's interval; its upper end leaves a margin for the luckiest trial
_RECIPES = {"drop_blocks": "blocks"}


class BuiltDecoder(NamedTuple):
    model: LanguageModel
    plan: Plan


class DecoderTrial(NamedTuple):
    steps: Steps
    candidate: Candidate
    size: float
    """Of its file, as a share of the input's."""
    seconds: float
    """Since the trial before it."""

    @property
    def kl(self) -> float:
        return self.candidate.divergence or 0.0


class DecoderTrials:
    def __init__(
        self, given: LanguageModel, step: Compress, context: LanguageContext, run_step: RunStep
    ) -> None:
        self.given, self.model, self.tried = given, given.in_float(), list[DecoderTrial]()
        self.confidence = step.confidence or _CONFIDENCE
        self.pace: float = context.recall("pace") or 0.0
        """The seconds of the longest pass through the layers."""
        self._context, self._run_step, self._seconds = context, run_step, 60 * step.minutes
        self._built = {key_of(()): BuiltDecoder(self.model, ())}
        self._began = time.monotonic() - (context.recall("seconds") or 0)

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._began)

    @property
    def context(self) -> LanguageContext:
        """Its progress stands where the clock does."""
        share = min(0.99, 1 - self.seconds_left / self._seconds)
        return self._context.part(share, share)

    def find(self, steps: Steps) -> BuiltDecoder | None:
        return self._built.get(key_of(steps))

    def build(self, steps: Steps) -> BuiltDecoder:
        if (key := key_of(steps)) not in self._built:
            before, last, began = self.build(steps[:-1]), steps[-1], time.monotonic()
            model, result = self._run_step(before.model, last, replace(self.context, scope=key))
            self._built[key] = BuiltDecoder(model, before.plan + (result.plan or (last.plain(),)))
            if not last.training:
                self.pace = self.context.keep("pace", max(self.pace, time.monotonic() - began))
            self.context.keep("seconds", time.monotonic() - self._began)
        return self._built[key]

    def divergence(self, steps: Steps) -> float:
        """By simulation, which is enough for a model that is not rounded."""

        def measured() -> float:
            return self._judge.score(self.build(steps).model, self.context.reporter).value("kl")

        return self.context.once(f"kl {key_of(steps)}", measured)

    def attempt(self, steps: Steps) -> DecoderTrial:
        """Score it on the holdout and time it, in the target's runtime."""
        found, size, seconds = self.context.once(
            f"trial {key_of(steps)}", lambda: self._measured(steps)
        )
        self.tried.append(trial := DecoderTrial(steps, Candidate(**found), size, seconds))
        self._context.reporter.tried(self._log())
        recipe = ", ".join(trial.candidate.recipe) or "the input"
        self.context.reporter.log(f"{recipe}: KL {trial.kl:.3g}, drop {trial.candidate.drop:.3g}")
        return trial

    def forget_all_but(self, *plans: Steps) -> None:
        """Frees every model that is not on the way to one of these."""
        wanted = {key_of(steps[:count]) for steps in plans for count in range(len(steps) + 1)}
        for key in self._built.keys() - wanted:
            del self._built[key]
            self._context.journal.forget(key)

    @cached_property
    def _judge(self) -> DecoderScorer:
        context = self.context
        return DecoderScorer(self.model, context.corpus.holdout, context.device, context.reporter)

    @cached_property
    def _before(self) -> TokenScores:
        return self._judge.score(self.model, self.context.reporter)

    def _measured(self, steps: Steps) -> tuple[dict[str, Any], float, float]:
        """A trial's other fields, in plain values."""
        (model, plan), context = self.build(steps), self.context
        scores, latency_ms, speedup = self._before, 0.0, 1.0
        if steps:
            scores = self._judge.score(model, context.reporter, context.runtime)
        if context.runtime.installed:
            latency = time_requests(self.given, model, context, QUICK).latency
            speedup = 1.0 if model is self.given else 1 / latency.ratio
            latency_ms = latency.before / speedup
        drop, low, high = scores.drop(self._before, context.metric, self.confidence)
        candidate = Candidate(
            recipe=tuple(_RECIPES.get(step["type"], step["type"]) for step in plan),
            plan=list(plan),
            macs=model.macs,
            params=model.params,
            latency_ms=latency_ms,
            speedup=speedup,
            score=scores.value(context.metric),
            drop=drop,
            interval=(low, high),
            divergence=scores.value("kl"),
        )
        size = context.runtime.size(model) / context.runtime.size(self.given)
        seconds = time.monotonic() - self._began - sum(trial.seconds for trial in self.tried)
        return dict(candidate), size, max(seconds, 0.0)

    def _log(self) -> TrialLog:
        """As the pages show a running search."""
        given, corpus = self.given, self._context.corpus
        trials = (
            Trial(
                asked=Design(),
                design=Design(),
                plan=each.plan,
                shares={
                    "latency": 1 / each.speedup,
                    "macs": each.macs / given.macs,
                    "params": each.params / given.params,
                    "size": size,
                },
                seconds=seconds,
                divergence=each.divergence,
                scored=Score(score=each.score, drop=each.drop, interval=each.interval),
            )
            for _, each, size, seconds in self.tried
        )
        return TrialLog(
            trials=tuple(trials),
            metric=self._context.metric,
            split=corpus.holdout_split,
            samples=len(corpus.holdout),
        )


def key_of(steps: Steps) -> str:
    return json.dumps([step.plain() for step in steps])
