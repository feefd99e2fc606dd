"""The search's clock, which is also the reporter of the steps inside it."""

import time
from collections.abc import Callable
from typing import Any

from secateur.span import Span
from secateur.spec.events import Reporter, Savable

State = Callable[[], dict[str, Any]]

_GRACE = 1.1  # work is sized to end on time, and abandoned at this multiple of the allowance


class OutOfTimeError(Exception):
    """Abandons the trial in hand."""


class Deadline(Span):
    """Its progress is the share of the time spent.

    The steps' series and warnings are dropped, since they may be of a trial that is. A step's
    snapshots go into the search's own.
    """

    def __init__(self, parent: Reporter, seconds: float, elapsed: float = 0) -> None:
        super().__init__(parent)
        self.seconds, self._began = seconds, time.monotonic() - elapsed
        self.binding = False
        """Whether the work in hand is abandoned when the time is up."""
        self.on_progress: Callable[[], None] = lambda: None
        self.on_snapshot: Callable[[int, State | None], None] = lambda *_: None
        """Called wherever the search could be saved, with the state of the step in hand."""
        self.partial: dict[str, Any] | None = None
        """What the step in hand had saved of itself, in a search that was resumed."""
        self._step_saves = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @elapsed.setter
    def elapsed(self, seconds: float) -> None:
        self._began = time.monotonic() - seconds

    @property
    def overdue(self) -> bool:
        return self.elapsed > _GRACE * self.seconds

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def end_step(self) -> None:
        self.partial, self._step_saves = None, False

    def progress(self, phase: str, fraction: float) -> None:
        spent = self.elapsed / self.seconds
        self.parent.progress(phase, min(spent, 0.99))
        self.on_progress()
        if not (self._step_saves or self.partial):  # or this would be saved in place of that
            self.on_snapshot(0, None)
        if spent > _GRACE and self.binding:
            raise OutOfTimeError

    def snapshot(self, iteration: int, state: State) -> None:
        self._step_saves = True
        self.on_snapshot(iteration, state)

    def resumed(self) -> dict[str, Any] | None:
        return self.partial

    def warn(self, message: str) -> None:
        self.log(message)

    def point(self, iteration: int, **values: float) -> None:
        pass

    def checkpoint(self, iteration: int, model: Savable) -> None:
        pass
