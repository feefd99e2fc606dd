"""Turning what the steps report into a job's events."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from secateur.pipeline.resume import State
from secateur.spec.compression import Compress
from secateur.spec.events import (
    Checkpoint,
    Event,
    Log,
    Offer,
    Point,
    Progress,
    Reporter,
    Savable,
    Snapshot,
    Timing,
    Tried,
)
from secateur.spec.jobs import Job
from secateur.spec.trials import TrialLog

_SCORING = 0.15
_FINISHING = 1.2  # scoring the result and writing its files, against scoring the input
_SPENT = 0.99  # of a search's allowance; what runs past it has no known length
_PACE_SECONDS = 30  # the ETA follows the pace of about this long


class JobReporter(Reporter):
    """The job is a row of spans: scoring the input, each step, and scoring the result."""

    def __init__(self, job: Job, state: State[Any], send: Callable[[Event], None]) -> None:
        self._job, self._state, self._send = job, state, send
        scoring = _SCORING * job.changes_model
        self._spans = [scoring, *(step.effort for step in job.steps), scoring]
        # An allowance of time says what a unit of effort is in seconds.
        searches = [step for step in job.steps if isinstance(step, Compress)]
        self._allowance = searches[0] if searches else None
        self._began = time.monotonic()
        self._step: int | None = None
        self._span = 0
        self._iteration = 0
        self._fraction = 0.0
        self._pace: deque[tuple[float, float]] = deque()
        self.offered: list[Any] = []
        self.points: list[Point] = []

    def start_step(self, index: int) -> None:
        self._step, self._span, self._iteration = index, index + 1, 0
        self.log(f"step {index + 1} of {len(self._job.steps)}: {self._job.steps[index].type}")
        self.progress("starting", 0)

    def finish_step(self) -> None:
        state = self._state
        state.iterations += self._iteration
        state.partial = None
        self.log(f"finished in {state.results[-1].seconds:.1f} s")
        self._step, self._span = None, len(state.results) + 1
        self._send(Snapshot(state.iterations, True, lambda path: state.save(path, None)))

    def log(self, message: str) -> None:
        self._send(Log(self._step, message))

    def warn(self, message: str) -> None:
        if message not in self._state.notes:
            self._state.notes.append(message)
            self._send(Log(self._step, message, "warning"))

    def progress(self, phase: str, fraction: float) -> None:
        if self._span == 0 and self._allowance and fraction > 0.02:
            self._weigh_scoring((time.monotonic() - self._began) / fraction)
        done = sum(self._spans[: self._span]) + fraction * self._spans[self._span]
        self._fraction = min(1.0, max(self._fraction, done / sum(self._spans)))
        searching = self._step is not None and isinstance(self._job.steps[self._step], Compress)
        eta = None if searching and fraction >= _SPENT else self._eta()
        self._send(Progress(self._step, phase, self._fraction, eta))

    def point(self, iteration: int, **values: float) -> None:
        assert self._step is not None
        self.points.append(Point(self._step, iteration, values))
        self._send(self.points[-1])

    def tried(self, log: TrialLog) -> None:
        assert self._step is not None
        self._send(Tried(self._step, log))

    def checkpoint(self, iteration: int, model: Savable) -> None:
        assert self._step is not None
        self._send(Checkpoint(self._step, iteration, model))

    def offer(self, index: int, model: Savable) -> None:
        assert self._step is not None
        self.offered.append(model)
        self._send(Offer(self._step, index, model))

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self._iteration = iteration
        total = self._state.iterations + iteration
        self._send(Snapshot(total, False, lambda path: self._state.save(path, state())))

    def resumed(self) -> dict[str, Any] | None:
        return self._state.partial

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._send(Timing(True))
        try:
            yield
        finally:
            self._send(Timing(False))

    def _weigh_scoring(self, seconds: float) -> None:
        """Give both scorings their true length, which may well be more than the search's."""
        assert self._allowance
        effort = seconds * self._allowance.effort / (60 * self._allowance.minutes)
        self._spans[0], self._spans[-1] = effort, _FINISHING * effort

    def _eta(self) -> float | None:
        now, pace = time.monotonic(), self._pace
        if self._fraction == 1:
            return 0.0
        if self._span == len(self._spans) - 1:
            return None  # the last scoring and timing have no known pace
        if not pace or self._fraction - pace[-1][1] > 0.2:  # a leap, as on resuming, is no pace
            pace.clear()
        pace.append((now, self._fraction))
        while len(pace) > 2 and now - pace[1][0] > _PACE_SECONDS:
            pace.popleft()
        then, before = pace[0]
        gained = self._fraction - before
        return (1 - self._fraction) * (now - then) / gained if gained > 0 else None
