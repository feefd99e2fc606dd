"""Progress reporting for one part of a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from secateur.spec.events import Reporter, Savable


class Span(Reporter):
    """A reporter whose progress from 0 to 1 covers `start` to `end` of its parent's.

    Everything else is passed on. With no bounds it shows a sign of life and makes no progress.
    """

    def __init__(self, parent: Reporter, phase: str = "", start: float = 0, end: float = 0) -> None:
        self.parent, self.phase, self._start, self._end = parent, phase, start, end

    def report(self, fraction: float) -> None:
        """Report progress in this span's own phase."""
        self.progress(self.phase, fraction)

    def progress(self, phase: str, fraction: float) -> None:
        self.parent.progress(phase, self._start + fraction * (self._end - self._start))

    def log(self, message: str) -> None:
        self.parent.log(message)

    def warn(self, message: str) -> None:
        self.parent.warn(message)

    def point(self, iteration: int, **values: float) -> None:
        self.parent.point(iteration, **values)

    def checkpoint(self, iteration: int, model: Savable) -> None:
        self.parent.checkpoint(iteration, model)

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self.parent.snapshot(iteration, state)

    def timing(self) -> AbstractContextManager[None]:
        return self.parent.timing()

    def resumed(self) -> dict[str, Any] | None:
        return self.parent.resumed()
