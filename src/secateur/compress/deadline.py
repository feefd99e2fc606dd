"""The search's clock."""

import time
from collections.abc import Callable
from typing import Any

from secateur.span import Span
from secateur.spec.events import Reporter

_GRACE = 1.1  # work is sized to end on time, and abandoned at this multiple of the allowance


class OutOfTimeError(Exception):
    """Abandons the candidate in hand."""


class Deadline(Span):
    """The reporter of the work inside a search. Its progress is the share of the time spent.

    The series and snapshots of that work are dropped: the search has its own.
    """

    def __init__(self, parent: Reporter, seconds: float, elapsed: float = 0) -> None:
        super().__init__(parent)
        self.seconds, self._began = seconds, time.monotonic() - elapsed
        self.binding = False
        """Until there is something to deliver, the search goes on whatever the time."""
        self.on_progress: Callable[[], None] = lambda: None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def progress(self, phase: str, fraction: float) -> None:
        spent = self.elapsed / self.seconds
        self.parent.progress(phase, min(spent, 0.99))
        self.on_progress()
        if spent > 1 and not self.binding:
            self.parent.warn(
                f"the first candidate takes longer than {self.seconds / 60:g} minutes, so the "
                "search goes on until it has one"
            )
        if spent > _GRACE and self.binding:
            raise OutOfTimeError

    def warn(self, message: str) -> None:
        self.log(message)  # it may be about a candidate that is dropped

    def point(self, iteration: int, **values: float) -> None:
        pass

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        pass

    def resumed(self) -> None:
        return None
