"""Running one trial: planning, building and measuring what the strategy asked for."""

from dataclasses import replace
from typing import Any

from secateur.cache import Cache
from secateur.compress.asking import unbuilt
from secateur.compress.builder import Builder, BuiltModel, RunStep
from secateur.compress.cuts.base import CutContext
from secateur.compress.deadline import Deadline, OutOfTimeError
from secateur.compress.judge import Judge
from secateur.compress.meter import Meter
from secateur.compress.planner import Planner
from secateur.compress.problem import problem_of
from secateur.compress.strategies import Move, strategy_for
from secateur.compress.strategies.base import WORTHWHILE
from secateur.context import Context
from secateur.formats.fingerprint import fingerprint
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered
from secateur.spec.base import Record, StepRecord, StepSpec
from secateur.spec.compression import Compress
from secateur.spec.errors import DivergedError, ExportError, NoiseError
from secateur.spec.pruning import Budget
from secateur.spec.trials import CutKind, Design, Shares, Trial, TrialLog

_HOPEFUL = 1.06  # a rough reading that is this far over its limit may yet be within it


class TrialOutcome(Record):
    """A trial, and what planning it showed of the input model."""

    trial: Trial
    ladders: dict[CutKind, tuple[float, ...]]
    inapplicable: dict[CutKind, str]
    out_of_time: bool = False

    def added_to(self, log: TrialLog) -> TrialLog:
        changes = {
            "trials": (*log.trials, self.trial),
            "ladders": {**log.ladders, **self.ladders},
            "inapplicable": {**log.inapplicable, **self.inapplicable},
        }
        return log.model_copy(update=changes)


class TrialRunner:
    """The part of a search that handles models. Each of its processes has one."""

    def __init__(
        self,
        dense: Model,
        step: Compress,
        context: Context,
        run_step: RunStep,
        cache: Cache,
        elapsed: float = 0,
    ) -> None:
        self._run_step = run_step
        self._passable: tuple[type[Exception], ...] = (DivergedError, NoiseError)
        if context.bench.target.from_config:  # its class may be unable to take a cut
            self._passable += (ExportError,)
        self.deadline = Deadline(context.reporter, 60 * step.minutes, elapsed)
        inner = replace(context, reporter=self.deadline, cache=cache)
        self.judge = Judge(dense, step, inner)
        self.meter = Meter(dense, step.budget or Budget(latency=1.0), context)
        shared = CutContext(dense, step, inner, self.meter, self.judge.learnable)
        self.builder = Builder(dense, inner, self._run_inner_step)
        self.planner = Planner(shared, self.builder)
        self.problem = problem_of(shared, self.judge)
        self.planned: Trial | None = None
        """The trial in hand, once it has a plan. A resumed search sets this, and runs its move."""

    def run(self, move: Move, log: TrialLog) -> TrialOutcome:
        deadline, began = self.deadline, self.deadline.elapsed
        trial, out_of_time = unbuilt(move.design, log), False
        deadline.binding = not move.essential
        try:
            trial = self._try(move, log)
        except OutOfTimeError:
            out_of_time = True
        except self._passable as error:
            if strategy_for(self.problem, log).best is None:
                raise
            deadline.log(f"a trial is passed over: {error}")
        finally:
            self.planned, deadline.binding = None, False
            deadline.end_step()
        return TrialOutcome(
            trial=trial.model_copy(update={"seconds": deadline.elapsed - began}),
            ladders=self.planner.ladders,
            inapplicable=self.planner.inapplicable,
            out_of_time=out_of_time,
        )

    def _try(self, move: Move, log: TrialLog) -> Trial:
        trials = log.trials
        if self.planned is None:
            outline = self.planner.outline(move, trials)
            if not self._is_worth_building(outline, log):
                return outline
            simulate = bool(move.seconds) and self._is_rounding_to_blame(outline, log)
            plan = self.planner.finished(outline, move, trials, simulate)
            if any(trial.plan == plan and self.problem.is_judged(trial) for trial in trials):
                return outline.model_copy(update={"stages": ()})  # two designs came to one plan
            self.planned = outline.model_copy(update={"plan": plan})
        return self._measured(self.planned, self.builder.build(self.planned.plan), log)

    def _is_worth_building(self, outline: Trial, log: TrialLog) -> bool:
        """By its costs alone. A cut that was not aimed at the budget is built to learn from."""
        design, problem = outline.design, self.problem
        if not (design.levels or design.rounding) or (outline.asked.levels and not design.levels):
            return False
        if _twin(design, log):
            return True
        if problem.max_drop is not None:
            # Rounding fewer layers is no gain where rounding them all passes and is faster. A cut
            # is no rival to a rounding alone, since the two are combined later.
            passing = strategy_for(problem, log).ranking() if design.rounding else log.trials[:1]
            rival = next((t for t in passing if design.levels or not t.design.levels), None)
            return bool(rival and outline.shares["latency"] * WORTHWHILE < rival.shares["latency"])
        aimed = design.land or not design.levels
        return not aimed or problem.excess(outline) < (_HOPEFUL if problem.measured else 1 + 1e-9)

    def _is_rounding_to_blame(self, outline: Trial, log: TrialLog) -> bool:
        """Whether it causes most of the divergence, so that a recovery has to simulate it."""
        design = outline.design
        if design.rounding in (None, "fp16") or design.base is None:
            return False
        floats = self.builder.build(outline.plan).model
        of_cuts = self.judge.compare(floats)["divergence"] if outline.plan else 0.0
        return bool(of_cuts < (log.trials[design.base].divergence or 0.0) / 2)

    def _measured(self, trial: Trial, built: BuiltModel, log: TrialLog) -> Trial:
        """A model that misses the budget is not scored."""
        problem, model = self.problem, built.model
        careful = problem.measured and problem.excess(trial) < _HOPEFUL
        runnable, design = as_delivered(model), trial.design
        if samples := sum(map(_samples_seen, built.plan)):
            design = design.model_copy(update={"recovery": min(samples, design.recovery)})
        trial = trial.model_copy(
            update={
                "design": design,
                "plan": built.plan,
                "changes": dict(built.changes),
                "weights": fingerprint(model),
                "shares": self._shares(model, _twin(design, log), careful=careful),
                "careful": careful,
                **self.judge.compare(runnable),
            }
        )
        if problem.excess(trial) > 1:
            return trial
        return trial.model_copy(update={"scored": self.judge.score(runnable)})

    def _shares(self, model: Model, twin: Trial | None, *, careful: bool) -> Shares:
        """A twin's timings hold, whichever process took them: a second could lose it to noise."""
        if twin is None or not self.problem.is_judged(twin):
            return self.meter.shares(model, careful=careful)
        if "size" not in twin.shares:
            return twin.shares
        return {**twin.shares, "size": self.meter.shares(model)["size"]}  # its card may differ

    def _run_inner_step(
        self, model: Model, step: StepSpec, context: Context
    ) -> tuple[Model, StepRecord]:
        made = self._run_step(model, step, context)
        if step.training:
            self.deadline.end_step()
        return made


def _twin(design: Design, log: TrialLog) -> Trial | None:
    """The trial that costs the same to run, since the design keeps its shapes and its rounding."""
    base = None if design.base is None else log.trials[design.base]
    return base if base and base.design.rounding == design.rounding else None


def _samples_seen(step: dict[str, Any]) -> int:
    training = step.get("during", step)
    return training.get("steps", 0) * training.get("batch_size", 0)
