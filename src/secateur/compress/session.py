"""A running search: it asks the strategy for moves, has them run, and tells the log."""

import time
from typing import Any

from secateur.cache import Cache
from secateur.compress import history
from secateur.compress.asking import next_move
from secateur.compress.builder import BuiltModel, RunStep
from secateur.compress.children import Delegated
from secateur.compress.deadline import State
from secateur.compress.frontier import frontier
from secateur.compress.reporting import announce
from secateur.compress.runner import TrialOutcome, TrialRunner
from secateur.compress.strategies import Move, Strategy, strategy_for
from secateur.context import Context
from secateur.loading.packing import pack, unpack
from secateur.model.module import Model
from secateur.spec.compression import Compress
from secateur.spec.executors import Executor
from secateur.spec.trials import Trial, TrialLog

_WAITING_SECONDS = 0.05
_RETIMING_SECONDS = 300  # the most that a move to other hardware may add to the allowance


class SearchSession:
    """It runs one trial at a time itself, and meanwhile keeps the executor's children busy."""

    def __init__(
        self,
        dense: Model,
        step: Compress,
        context: Context,
        run_step: RunStep,
        cache: Cache,
        executor: Executor | None,
    ) -> None:
        # A snapshot from before searches had a log holds nothing that a plan could make again.
        state = saved if (saved := context.reporter.resumed()) and "log" in saved else {}
        runner = TrialRunner(dense, step, context, run_step, cache, state.get("elapsed", 0))
        self.runner, self._deadline, self._reporter = runner, runner.deadline, context.reporter
        self._delegated = Delegated(executor, runner)
        self._own: Move | None = None
        self._exhausted = False  # until a trial ends, the strategy has no further move
        self._reachable = step.budget is None
        self.hurried = False
        """Whether something that was worth trying was left out for want of time."""
        self.log = history.new_log(dense, step, context, runner.judge, runner.meter.shares(dense))
        if state:
            self._load_state_dict(state)
        elif step.continue_from:
            self.log = history.continued(self.log, history.earlier_log(step.continue_from, context))
            history.adopt_models(context.earlier[step.continue_from], self.log, runner.builder)
            self._reporter.log(f"the search goes on from {len(self.log.trials) - 1} trials")
            self._reporter.tried(self.log)
        else:
            if context.reporter.resumed():
                self._reporter.log("an earlier release began this search, so it starts afresh")
            announce(self.log, runner.meter.units[0], self._reporter)
        self._deadline.on_snapshot = self._offer_snapshot

    @property
    def strategy(self) -> Strategy:
        return strategy_for(self.runner.problem, self.log)

    def run(self) -> None:
        """Until the time is up, or nothing is left that promises a gain."""
        self._deadline.on_progress = self._attend_to_children
        if self.runner.planned:
            self._run_here(Move(self.runner.planned.asked, essential=True))
        while True:
            if move := self.ask():
                if any(trial.design.levels for trial in self.log.trials):
                    self._refuse_the_unreachable()
                self._run_here(move)
            elif self._delegated.moves and not (self._deadline.overdue and self._may_end()):
                time.sleep(_WAITING_SECONDS)
                self._deadline.progress("waiting for other workers", 0)
            else:
                break
        self._deadline.on_progress = lambda: None
        strategy = self.strategy
        strategy.next(self._deadline.left)
        self.hurried |= bool(strategy.skipped or self._delegated.moves)
        if strategy.best is None:
            self._refuse_the_unreachable()
            closest = min(self.log.trials, key=self.runner.problem.excess)
            raise self.runner.meter.refusal(closest.shares)

    def ask(self) -> Move | None:
        """The strategy's next move, besides those that are under way."""
        if self._exhausted:
            return None
        under_way = [*filter(None, [self._own]), *self._delegated.moves]
        move = next_move(self.runner.problem, self.log, under_way, self._deadline.left)
        self._exhausted = move is None
        return move

    def tell(self, outcome: TrialOutcome) -> None:
        self.log, self._exhausted = outcome.added_to(self.log), False
        self.hurried |= outcome.out_of_time
        announce(self.log, self.runner.meter.units[0], self._reporter)

    def limit(self, divergence: float) -> None:
        """From now on, only a trial of less divergence keeps to `max_drop`."""
        self.log, self._exhausted = self.log.model_copy(update={"ceiling": divergence}), False

    def _run_here(self, move: Move) -> None:
        self._own = move
        outcome = self.runner.run(move, self.log)
        self._own = None
        self.tell(outcome)

    def _attend_to_children(self) -> None:
        """Called at every sign of life, so that no child waits for the trial in hand to end."""
        for outcome in self._delegated.collect():
            self._exhausted = False  # a lost move is not in the log, and so is asked again
            if outcome:
                self.tell(outcome)
                self._deadline.binding |= self._own is not None and self._may_end()
        # An idle parent takes the next move itself, since only its own trial is in its snapshots.
        while self._own and self._delegated.has_room and (move := self.ask()):
            if not self._delegated.offer(move, self.log):
                break

    def _may_end(self) -> bool:
        """Whether no trial is essential any more."""
        return self.strategy.next(0) is None

    def _refuse_the_unreachable(self) -> None:
        """Before time goes into repairs, by a sketch of the deepest cuts."""
        if not (self._reachable or (strategy := self.strategy).best):
            rounding = next(iter(self.runner.problem.roundings), None)
            self.runner.meter.check(self.runner.planner.smallest(strategy.kinds, rounding))
            self._reachable = True

    def _offer_snapshot(self, iteration: int, partial: State | None) -> None:
        self._reporter.snapshot(len(self.log.trials) + iteration, lambda: self._state_dict(partial))

    def _state_dict(self, partial: State | None) -> dict[str, Any]:
        """With the models that would be dear to build again."""
        builder, pending = self.runner.builder, self.runner.planned
        kept = [builder.find(trial.plan) for trial in frontier(self.strategy)]
        done, started = builder.prefix(pending.plan if pending else ())
        if pending:  # its first steps, as they were settled
            pending = pending.model_copy(update={"plan": started.plan + pending.plan[done:]})
        models = {str(b.plan): b for b in (*kept, started) if b and b.plan}.values()
        return {
            "elapsed": self._deadline.elapsed,
            "log": self.log.model_dump_json(),
            "pending": pending and pending.model_dump_json(),
            "partial": partial and partial(),
            "models": [(pack(built.model), built.plan, dict(built.changes)) for built in models],
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        saved, deadline = TrialLog.model_validate_json(state["log"]), self._deadline
        if saved.timed_on != self.log.timed_on:
            self._reporter.log(f"its trials were timed on {saved.timed_on}, and are timed again")
            deadline.elapsed -= max(0, min(deadline.seconds / 5, _RETIMING_SECONDS) - deadline.left)
        self.log = history.resumed(self.log, saved)
        self.runner.planned = state["pending"] and Trial.model_validate_json(state["pending"])
        deadline.partial = state["partial"]
        for packed, plan, changes in state["models"]:
            self.runner.builder.keep(BuiltModel(unpack(packed), plan, changes))
        self._reporter.log(f"the search goes on from its {len(self.log.trials) - 1} trials")
        self._reporter.tried(self.log)
