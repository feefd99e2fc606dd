"""Making candidates from one model, within a time allowance, and keeping their record."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from secateur.context import Context
from secateur.cost.bench import ROUGH
from secateur.cost.macs import count_macs, count_params
from secateur.decompose.decomposer import decompose
from secateur.evaluation.paired import PairedEvaluator
from secateur.model.module import Model
from secateur.prune.pruner import Pruner
from secateur.quantize.int8 import as_delivered
from secateur.quantize.quantizer import Quantizer
from secateur.span import Span
from secateur.spec.compression import Candidate, Compress
from secateur.spec.decomposition import Decompose
from secateur.spec.errors import BudgetError, DivergedError, InvalidRequestError, NoiseError
from secateur.spec.events import Reporter
from secateur.spec.pruning import Budget, Prune
from secateur.spec.training import Distill
from secateur.train.steps import distill

_REPORT_IMAGES = 2000
_LEAST_EPOCHS = 0.25


class OutOfTimeError(Exception):
    """Abandons the candidate in hand."""


@dataclass(frozen=True)
class Draft:
    model: Model
    recipe: tuple[str, ...] = ()

    def then(self, step: str, model: Model) -> "Draft":
        return Draft(model, (*self.recipe, step))


@dataclass(frozen=True)
class Entry:
    model: Model
    candidate: Candidate


class Deadline(Span):
    """The search's reporter: progress is the share of the time spent, and ends work past it."""

    def __init__(self, parent: Reporter, seconds: float) -> None:
        super().__init__(parent)
        self.seconds, self._began = seconds, time.monotonic()
        self.binding = False
        """Until there is something to deliver, the search goes on whatever the time."""

    @property
    def spent(self) -> float:
        return (time.monotonic() - self._began) / self.seconds

    def progress(self, phase: str, fraction: float) -> None:
        self.parent.progress(phase, min(self.spent, 0.99))
        if self.binding and self.spent > 1:
            raise OutOfTimeError

    def warn(self, message: str) -> None:
        self.log(message)  # it may be about a candidate that is dropped

    def point(self, iteration: int, **values: float) -> None:
        pass

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        pass

    def resumed(self) -> None:
        return None


class CandidateBuilder:
    def __init__(self, model: Model, step: Compress, context: Context) -> None:
        self.dense, self.step, self.reporter = model, step, context.reporter
        self.deadline = Deadline(context.reporter, 60 * step.minutes)
        self.context = replace(context, reporter=self.deadline, teachers={"input": model})
        self.entries: list[Entry] = []
        # With a budget, these scores steer nothing: they are there for the user to read.
        split = context.unseen if step.budget is None else None
        split = split or context.data.report.subset(_REPORT_IMAGES, context.seed)
        start = time.monotonic()
        self.evaluator = PairedEvaluator(model, split, step.confidence or 0.95, self.context)
        self._seconds_per_image = (time.monotonic() - start) / len(split)
        self._dense_ms = context.bench.compare(model, model, "latency", ROUGH).before

    @property
    def may_quantize(self) -> bool:
        """Supplied readings are of float models, and say nothing about int8."""
        return self.step.int8 and self.context.bench.target.runs_int8 and not self.context.readings

    @cached_property
    def pruner(self) -> Pruner:
        """Its statistics serve every candidate."""
        step = self.step
        options = step.model_dump(include={"align", "include", "exclude", "images"})
        return Pruner(
            self.dense, Prune(budget=step.budget or Budget(latency=1.0), **options), self.context
        )

    def enter(self, draft: Draft) -> Entry:
        """Score and time a candidate."""
        model, ratio = draft.model, 1.0
        scored = self.evaluator.compare(as_delivered(model))
        if model is not self.dense:
            ratio = self.context.bench.compare(self.dense, model, "latency").ratio
        candidate = Candidate(
            recipe=draft.recipe,
            macs=count_macs(model),
            params=count_params(model),
            latency_ms=self._dense_ms * ratio,
            speedup=1 / ratio,
            **scored._asdict(),
        )
        self.reporter.point(len(self.entries), speedup=1 / ratio, drop=scored.drop)
        self.reporter.log(
            f"{' + '.join(draft.recipe) or 'the input'}: {1 / ratio:.2f} times as fast, "
            f"{candidate.macs / max(1, count_macs(self.dense)):.2f} of the MACs, "
            f"drop {scored.drop:.4f}"
        )
        self.entries.append(Entry(model, candidate))
        return self.entries[-1]

    def quantized(self, draft: Draft, floats: Collection[str] = ()) -> Draft:
        return draft.then("quantize", Quantizer(draft.model, self.context).convert(floats))

    def decomposed(self, draft: Draft, budget: Budget) -> Draft | None:
        """None where factors cannot meet the budget, as is common for latency."""
        options = self.step.model_dump(include={"include", "exclude", "images"})
        step = Decompose(budget=budget, align=self.pruner.align, **options)
        try:
            model, result = decompose(draft.model, step, self.context)
        except (BudgetError, NoiseError, InvalidRequestError) as error:
            self.reporter.log(f"decomposing is passed over: {error}")
            return None
        return draft.then("decompose", model) if result.layers else None

    def distilled(self, draft: Draft, share: float) -> Draft | None:
        """For about this share of the time that is left. None where that is too short to help."""
        seconds = share * (1 - self.deadline.spent) * self.deadline.seconds
        # One pass of the teacher, and of the student a slower pass forward and two backward.
        passes = 1 + 5 * count_macs(draft.model) / max(1, count_macs(self.dense))
        epochs = seconds / (passes * self._seconds_per_image * len(self.context.data.train))
        if not self.step.epochs or epochs < min(_LEAST_EPOCHS, self.step.epochs):
            return None
        step = Distill(teacher="input", epochs=min(epochs, self.step.epochs))
        try:
            return draft.then("distill", distill(draft.model, step, self.context)[0])
        except DivergedError as error:
            self.reporter.log(f"distilling is passed over: {error}")
            return None
