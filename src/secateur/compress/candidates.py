"""The record of a search: its finished models, each scored and timed, and its saved state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from secateur.compress.cuts.base import Setting
from secateur.compress.deadline import Deadline
from secateur.compress.meter import Meter
from secateur.compress.planner import Draft, Planner, Stage
from secateur.compress.probe import Probe, seconds_per_sample
from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.data.feed import Split
from secateur.evaluation.paired import PairedEvaluator
from secateur.loading.packing import pack, unpack
from secateur.model.module import Model
from secateur.profiling.budgets import BudgetCheck
from secateur.profiling.profiler import Profiler
from secateur.quantize.int8 import as_delivered, with_quantization
from secateur.quantize.training import train_quantized
from secateur.spec.compression import Candidate, Compress
from secateur.spec.errors import DivergedError
from secateur.spec.pruning import Budget
from secateur.spec.training import Distill, TrainResult
from secateur.train.steps import distill

# Shares of the allowance, for one pass of the input model.
_PROBE_TIME, _SCORING_TIME, _JUDGING_TIME = 0.025, 0.04, 0.15
_FEWEST_JUDGED = 256
_LEAST_EPOCHS = 0.25
# What a student's step costs, in passes of inference: a slower one forward and two backward.
_PASSES, _ROUNDED_PASSES = 5, 9

Trainer = Callable[[Model, Distill, Context], tuple[Model, TrainResult]]


@dataclass(frozen=True)
class Entry:
    draft: Draft
    candidate: Candidate

    @property
    def divergence(self) -> float:
        return self.candidate.divergence or 0.0


class Candidates:
    """Keeps the models that may yet be delivered, and the figures of all."""

    def __init__(self, dense: Model, step: Compress, context: Context) -> None:
        self.dense, self.step, self.reporter = dense, step, context.reporter
        state = context.reporter.resumed() or {}
        self.deadline = Deadline(context.reporter, 60 * step.minutes, state.get("elapsed", 0))
        self.context = context = replace(context, reporter=self.deadline, teachers={"input": dense})
        # A resumed search keeps its pace, since that decides which samples it compares on.
        self._pace: float = state.get("pace") or seconds_per_sample(dense, context)
        self.probe = Probe(dense, context, self._samples(_PROBE_TIME))
        budget, supplied = step.budget or Budget(latency=1.0), Profiler(dense, context).supplied
        check = BudgetCheck(dense, budget, context.bench, self.reporter, supplied)
        self.meter = Meter(dense, budget, context, check)
        setting = Setting(dense, step, context, self.meter, self.probe)
        self.planner = Planner(setting, self.deadline, self._pace)
        self.evaluator = PairedEvaluator(dense, self._split(), step.confidence or 0.95, context)
        self.tried: list[Candidate] = []
        self.entries: list[Entry] = []
        self._epochs, self._slowness = 0.0, 1.0  # of the last lesson; its time over the estimate
        if state:
            self._load_state_dict(state)
        else:
            self.enter(Draft(dense))
        self.deadline.on_progress = self._offer_snapshot

    @property
    def may_quantize(self) -> bool:
        """Supplied readings are of float models, and say nothing about int8."""
        return self.step.int8 and self.context.bench.target.runs_int8 and not self.context.readings

    @property
    def entry_seconds(self) -> float:
        """About how long it takes to score and time a model that costs what the input does."""
        samples = len(self.evaluator.split) + len(self.probe.split)
        return samples * self._pace + 3 * self.meter.seconds

    def enter(self, draft: Draft) -> Entry:
        """Score and time a candidate."""
        model, dense = draft.model, self.dense
        scored = self.evaluator.compare(as_delivered(model))
        ratio = 1.0 if model is dense else self.context.bench.recall(dense, model, "latency").ratio
        candidate = Candidate(
            recipe=draft.recipe,
            macs=count_macs(model),
            params=count_params(model),
            latency_ms=self.meter.dense_ms * ratio,
            speedup=1 / ratio,
            divergence=0.0 if model is dense else self.probe.divergence(model, dense),
            **scored._asdict(),
        )
        self.reporter.point(len(self.tried), speedup=1 / ratio, drop=scored.drop)
        self.reporter.log(
            f"{' + '.join(draft.recipe) or 'the input'}: {1 / ratio:.2f} times as fast, "
            f"{candidate.macs / max(1, count_macs(dense)):.2f} of the MACs, "
            f"divergence {candidate.divergence:.3g}, drop {scored.drop:.4f}"
        )
        self.tried.append(candidate)
        self.entries.append(entry := Entry(draft, candidate))
        return entry

    def distilled(self, entry: Entry, share: float) -> Draft | None:
        """For about this share of the time that is left. None where that is too short to help.

        A quantised model trains with simulated rounding where the rounding does most of the harm.
        Otherwise its float weights train, which is quicker, and are then quantised again.
        """
        draft, form = entry.draft, entry.draft.model.quantization
        seconds = share * self.deadline.left - self.entry_seconds
        if not (draft.recipe and self.step.epochs):
            return None
        if form is None:
            return self._trained(draft, distill, seconds, _PASSES)
        floats = Draft(with_quantization(draft.model, None), draft.recipe[:-1], draft.stages[:-1])
        of_cuts = self.probe.divergence(floats.model, self.dense) if floats.recipe else 0.0
        if form.weights and of_cuts < entry.divergence / 2:
            return self._trained(draft, train_quantized, seconds, _ROUNDED_PASSES)
        seconds -= self.planner.seconds(["int8"])
        trained = self._trained(floats, distill, seconds, _PASSES) if floats.recipe else None
        return trained and self.planner.quantized(trained)

    def _trained(self, draft: Draft, train: Trainer, seconds: float, passes: float) -> Draft | None:
        again = "distill" in draft.recipe
        images = self.probe.learnable - again  # with one fewer, they come in another order
        # One pass of the teacher, and the student's.
        work = 1 + passes * count_macs(draft.model) / max(1, count_macs(self.dense))
        foreseen, began = work * self._pace * images, self.deadline.elapsed
        allowed = self.step.epochs - again * self._epochs
        epochs = min(seconds / (self._slowness * foreseen), allowed)
        if epochs < min(_LEAST_EPOCHS, self.step.epochs):
            return None
        # The result competes with its start as a candidate, on more samples than a holdout has.
        step = Distill(teacher="input", epochs=epochs, images=max(2, images), keep="last")
        try:
            model, _ = train(draft.model, step, self.context)
        except DivergedError as error:
            self.reporter.log(f"distilling is passed over: {error}")
            return None
        self._epochs, self._slowness = epochs, (self.deadline.elapsed - began) / (epochs * foreseen)
        if model is draft.model:
            return None
        return Draft(model, draft.recipe if again else (*draft.recipe, "distill"), draft.stages)

    def _samples(self, share: float) -> int:
        return int(share * self.deadline.seconds / self._pace)

    def _split(self) -> Split:
        """Where candidates are scored. With a budget, the scores steer nothing."""
        context = self.context
        if self.step.budget is None:
            split = context.unseen or context.data.report
            return split.subset(max(_FEWEST_JUDGED, self._samples(_JUDGING_TIME)), context.seed)
        report = context.data.report
        return report if len(report) <= self._samples(_SCORING_TIME) else self.probe.split

    def _offer_snapshot(self) -> None:
        trials = sum(len(curve.trials) for curve in self.planner.curves.values())
        self.reporter.snapshot(len(self.tried) + trials, self._state_dict)

    def _state_dict(self) -> dict[str, Any]:
        entries = [
            (
                pack(entry.draft.model) if entry.draft.recipe else None,
                [tuple(stage) for stage in entry.draft.stages],
                self.tried.index(entry.candidate),
            )
            for entry in self.entries
        ]
        return {
            "elapsed": self.deadline.elapsed,
            "pace": self._pace,
            "planner": self.planner.state_dict(),
            "tried": [candidate.model_dump_json() for candidate in self.tried],
            "entries": entries,
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.planner.load_state_dict(state["planner"])
        self.tried = [Candidate.model_validate_json(text) for text in state["tried"]]
        for packed, stages, place in state["entries"]:
            model, candidate = self.dense if packed is None else unpack(packed), self.tried[place]
            draft = Draft(model, candidate.recipe, tuple(Stage(*stage) for stage in stages))
            self.entries.append(Entry(draft, candidate))
        self.reporter.log(f"the search goes on from its {len(self.tried)} candidates")
