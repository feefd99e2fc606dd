"""A search on several workers: the trials that its children have, and a child's own loop."""

from typing import NoReturn

import torch

from secateur.compress.runner import TrialOutcome, TrialRunner
from secateur.compress.strategies import Move
from secateur.spec.base import Record
from secateur.spec.executors import Executor, Parent
from secateur.spec.trials import TrialLog


class TrialOrder(Record):
    """A move, and all that a child needs to run it as its parent would."""

    move: Move
    log: TrialLog
    elapsed: float
    limits: dict[str, float]
    """A budget in milliseconds becomes a share by the parent's reading of the input model."""
    threads: int
    """A plan repeats its weights only on as many."""


class Delegated:
    """The moves that children are running. With no executor there is never room for one."""

    def __init__(self, executor: Executor | None, runner: TrialRunner) -> None:
        self._executor, self._runner = executor, runner
        self._moves: dict[str, Move] = {}

    @property
    def moves(self) -> list[Move]:
        return list(self._moves.values())

    @property
    def has_room(self) -> bool:
        return self._executor is not None and self._executor.has_room

    def offer(self, move: Move, log: TrialLog) -> bool:
        """Give it to a child that is idle, or else ask for more children and say False."""
        assert self._executor
        order = TrialOrder(
            move=move,
            log=log,
            elapsed=self._runner.deadline.elapsed,
            limits=self._runner.meter.limits,
            threads=torch.get_num_threads(),
        )
        if (ticket := self._executor.submit(order.model_dump_json())) is None:
            self._executor.recruit()
            return False
        self._moves[ticket] = move
        return True

    def collect(self) -> list[TrialOutcome | None]:
        """Of the moves that have ended. None is for one whose child was lost."""
        outcomes = []
        for ticket, answer in self._executor.poll() if self._executor else ():
            del self._moves[ticket]
            outcomes.append(TrialOutcome.model_validate_json(answer) if answer else None)
        return outcomes


def serve(parent: Parent, runner: TrialRunner) -> NoReturn:
    """Run the parent's trials, until the job is stopped."""
    while True:
        order = TrialOrder.model_validate_json(parent.next_task())
        torch.set_num_threads(order.threads)
        runner.deadline.elapsed = order.elapsed
        runner.meter.limits.update(order.limits)
        parent.answer(runner.run(order.move, order.log).model_dump_json())
