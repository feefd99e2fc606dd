"""A step that runs other steps inside itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from secateur.spec.events import Reporter, Savable


class Part(Reporter):
    """Passes everything on, with its progress squeezed into a stretch of the whole step's."""

    def __init__(self, whole: Reporter, start: float = 0, end: float = 1) -> None:
        self.whole, self._start, self._end = whole, start, end

    def progress(self, phase: str, fraction: float) -> None:
        self.whole.progress(phase, self._start + fraction * (self._end - self._start))

    def log(self, message: str) -> None:
        self.whole.log(message)

    def warn(self, message: str) -> None:
        self.whole.warn(message)

    def point(self, iteration: int, **values: float) -> None:
        self.whole.point(iteration, **values)

    def checkpoint(self, iteration: int, model: Savable) -> None:
        self.whole.checkpoint(iteration, model)

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self.whole.snapshot(iteration, state)

    def timing(self) -> AbstractContextManager[None]:
        return self.whole.timing()

    def resumed(self) -> dict[str, Any] | None:
        return self.whole.resumed()
