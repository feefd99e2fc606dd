"""A running search: it asks the strategy, plans, builds, measures, and adds to the log."""

from dataclasses import replace
from typing import Any

from secateur.cache import Cache
from secateur.compress import history
from secateur.compress.builder import Builder, BuiltModel, RunStep
from secateur.compress.cuts.base import CutContext
from secateur.compress.deadline import Deadline, OutOfTimeError, State
from secateur.compress.frontier import frontier
from secateur.compress.judge import Judge
from secateur.compress.meter import Meter
from secateur.compress.planner import Planner
from secateur.compress.problem import problem_of
from secateur.compress.reporting import announce
from secateur.compress.strategies import Move, Strategy, strategy_for
from secateur.compress.strategies.base import WORTHWHILE
from secateur.context import Context
from secateur.formats.fingerprint import fingerprint
from secateur.loading.packing import pack, unpack
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered
from secateur.spec.base import StepRecord, StepSpec
from secateur.spec.compression import Compress
from secateur.spec.errors import DivergedError, NoiseError
from secateur.spec.pruning import Budget
from secateur.spec.trials import Trial, TrialLog

_HOPEFUL = 1.06  # a rough reading that is this far over its limit may yet be within it


class SearchSession:
    def __init__(
        self, dense: Model, step: Compress, context: Context, run_step: RunStep, cache: Cache
    ) -> None:
        self._reporter, self._run_step = context.reporter, run_step
        # A snapshot from before searches had a log holds nothing that a plan could make again.
        state = saved if (saved := context.reporter.resumed()) and "log" in saved else {}
        self.deadline = Deadline(context.reporter, 60 * step.minutes, state.get("elapsed", 0))
        inner = replace(context, reporter=self.deadline, cache=cache)
        self.judge = Judge(dense, step, inner)
        self.meter = Meter(dense, step.budget or Budget(latency=1.0), context)
        shared = CutContext(dense, step, inner, self.meter, self.judge.learnable)
        self.builder = Builder(dense, inner, self._run_inner_step)
        self._planner = Planner(shared, self.builder)
        self._problem = problem_of(shared, self.judge)
        self._pending: Trial | None = None
        self._reachable = step.budget is None
        self.hurried = False
        """Whether something that was worth trying was left out for want of time."""
        self.log = history.new_log(dense, step, inner, self.judge, self.meter.shares(dense))
        if state:
            self._load_state_dict(state)
        elif step.continue_from:
            self.log = history.continued(self.log, history.earlier_log(step.continue_from, context))
            history.adopt_models(context.earlier[step.continue_from], self.log, self.builder)
            self._reporter.log(f"the search goes on from {len(self.log.trials) - 1} trials")
            self._reporter.tried(self.log)
        else:
            announce(self.log, self.meter.units[0], self._reporter)
        self.deadline.on_snapshot = self._offer_snapshot

    @property
    def strategy(self) -> Strategy:
        return strategy_for(self._problem, self.log)

    def run(self) -> None:
        """Until the time is up, or nothing is left that promises a gain."""
        if self._pending:
            self._attempt(Move(self._pending.asked, essential=True))
        while move := (strategy := self.strategy).next(self.deadline.left):
            if strategy.best is None and any(trial.design.levels for trial in self.log.trials):
                self._refuse_the_unreachable(strategy)
            self._attempt(move)
        self.hurried |= bool(strategy.skipped)
        self.deadline.binding = False
        if strategy.best is None:
            self._refuse_the_unreachable(strategy)
            raise self.meter.refusal(min(self.log.trials, key=self._problem.excess).shares)

    def _attempt(self, move: Move) -> None:
        deadline, began = self.deadline, self.deadline.elapsed
        deadline.binding = not move.essential
        # A trial that fails stands in the log as the input's like, so that it is not asked again.
        trial = Trial(asked=move.design, design=move.design, shares=self.log.trials[0].shares)
        try:
            trial = self._try(move)
        except OutOfTimeError:
            self.hurried = True
        except (DivergedError, NoiseError) as error:
            if self.strategy.best is None:
                raise
            self._reporter.log(f"a trial is passed over: {error}")
        finally:
            self._pending = None
            deadline.end_step()
        planner, log = self._planner, self.log
        trial = trial.model_copy(update={"seconds": deadline.elapsed - began})
        self.log = log.model_copy(
            update={
                "trials": (*log.trials, trial),
                "ladders": {**log.ladders, **planner.ladders},
                "inapplicable": {**log.inapplicable, **planner.inapplicable},
            }
        )
        announce(self.log, self.meter.units[0], self._reporter)

    def _try(self, move: Move) -> Trial:
        trials = self.log.trials
        if self._pending is None:
            outline = self._planner.outline(move, trials)
            if not self._is_worth_building(outline):
                return outline
            simulate = bool(move.seconds) and self._is_rounding_to_blame(outline)
            plan = self._planner.finished(outline, move, trials, simulate)
            if any(trial.plan == plan and self._problem.is_judged(trial) for trial in trials):
                return outline.model_copy(update={"stages": ()})  # two designs came to one plan
            self._pending = outline.model_copy(update={"plan": plan})
        return self._measured(self._pending, self.builder.build(self._pending.plan))

    def _is_worth_building(self, outline: Trial) -> bool:
        """By its costs alone. A cut that was not aimed at the budget is built to learn from."""
        design, problem = outline.design, self._problem
        if not (design.levels or design.rounding) or (outline.asked.levels and not design.levels):
            return False
        if (
            design.base is not None
            and design.rounding == self.log.trials[design.base].design.rounding
        ):
            return True
        if problem.max_drop is not None:
            rival = self.strategy.best if design.rounding and design.levels else self.log.trials[0]
            return bool(rival and outline.shares["latency"] * WORTHWHILE < rival.shares["latency"])
        aimed = design.land or not design.levels
        return not aimed or self._problem.excess(outline) < (
            _HOPEFUL if problem.measured else 1 + 1e-9
        )

    def _is_rounding_to_blame(self, outline: Trial) -> bool:
        """Whether it causes most of the divergence, so that a recovery has to simulate it."""
        design = outline.design
        if design.rounding in (None, "fp16") or design.base is None:
            return False
        floats = self.builder.build(outline.plan).model
        of_cuts = self.judge.compare(floats)["divergence"] if outline.plan else 0.0
        return bool(of_cuts < (self.log.trials[design.base].divergence or 0.0) / 2)

    def _measured(self, trial: Trial, built: BuiltModel) -> Trial:
        """A model that misses the budget is not scored."""
        problem, model = self._problem, built.model
        careful = problem.measured and self._problem.excess(trial) < _HOPEFUL
        runnable, design = as_delivered(model), trial.design
        if samples := sum(map(_samples_seen, built.plan)):
            design = design.model_copy(update={"recovery": min(samples, design.recovery)})
        trial = trial.model_copy(
            update={
                "design": design,
                "plan": built.plan,
                "changes": dict(built.changes),
                "weights": fingerprint(model),
                "shares": self.meter.shares(model, careful=careful),
                "careful": careful,
                **self.judge.compare(runnable),
            }
        )
        if self._problem.excess(trial) > 1:
            return trial
        return trial.model_copy(update={"scored": self.judge.score(runnable)})

    def _refuse_the_unreachable(self, strategy: Strategy) -> None:
        """Before time goes into repairs, by a sketch of the deepest cuts."""
        if not self._reachable:
            rounding = next(iter(self._problem.roundings), None)
            self.meter.check(self._planner.smallest(strategy.kinds, rounding))
            self._reachable = True

    def _run_inner_step(
        self, model: Model, step: StepSpec, context: Context
    ) -> tuple[Model, StepRecord]:
        made = self._run_step(model, step, context)
        if step.training:
            self.deadline.end_step()
        return made

    def _offer_snapshot(self, iteration: int, partial: State | None) -> None:
        self._reporter.snapshot(len(self.log.trials) + iteration, lambda: self._state_dict(partial))

    def _state_dict(self, partial: State | None) -> dict[str, Any]:
        """With the models that would be dear to build again."""
        strategy, pending = self.strategy, self._pending
        kept = [self.builder.find(trial.plan) for trial in frontier(strategy)]
        done, started = self.builder.prefix(pending.plan if pending else ())
        if pending:  # its first steps, as they were settled
            pending = pending.model_copy(update={"plan": started.plan + pending.plan[done:]})
        models = {str(b.plan): b for b in (*kept, started) if b and b.plan}.values()
        return {
            "elapsed": self.deadline.elapsed,
            "log": self.log.model_dump_json(),
            "pending": pending and pending.model_dump_json(),
            "partial": partial and partial(),
            "models": [(pack(built.model), built.plan, dict(built.changes)) for built in models],
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.log = TrialLog.model_validate_json(state["log"])
        self._pending = state["pending"] and Trial.model_validate_json(state["pending"])
        self.deadline.partial = state["partial"]
        for packed, plan, changes in state["models"]:
            self.builder.keep(BuiltModel(unpack(packed), plan, changes))
        self._reporter.log(f"the search goes on from its {len(self.log.trials) - 1} trials")
        self._reporter.tried(self.log)


def _samples_seen(step: dict[str, Any]) -> int:
    training = step.get("during", step)
    return training.get("steps", 0) * training.get("batch_size", 0)
