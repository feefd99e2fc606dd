"""Splitting a step into phases, each with its own progress and its own resumable state."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from secateur.span import Span
from secateur.spec.events import Reporter, Savable

T = TypeVar("T")


class Phases:
    """Runs each phase once, however often the job is interrupted.

    `efforts` names the phases in order, each with its rough length.
    """

    def __init__(self, reporter: Reporter, efforts: Mapping[str, float]) -> None:
        self._reporter, self._efforts = reporter, efforts
        saved = reporter.resumed() or {"results": {}, "iterations": 0, "partial": None}
        self._results: dict[str, Any] = saved["results"]
        self._iterations: int = saved["iterations"]
        self._partial: dict[str, Any] | None = saved["partial"]

    def run(self, name: str, work: Callable[[Reporter], T], *, series: bool = False) -> T:
        """Run `work`, or return its saved result (tensors, plain values). `series` keeps points."""
        if name not in self._results:
            done = sum(self._efforts[finished] for finished in self._results)
            total = sum(self._efforts.values())
            phase = _Phase(self, name, done / total, (done + self._efforts[name]) / total, series)
            phase.report(0)
            self._results[name] = work(phase)
            self._iterations += phase.iteration
            self._partial = None
        return self._results[name]

    def _snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self._reporter.snapshot(
            self._iterations + iteration,
            lambda: {"results": self._results, "iterations": self._iterations, "partial": state()},
        )


class _Phase(Span):
    def __init__(self, phases: Phases, name: str, start: float, end: float, series: bool) -> None:
        super().__init__(phases._reporter, name, start, end)
        self._phases, self._series = phases, series
        self.iteration = 0

    def log(self, message: str) -> None:
        super().log(f"{self.phase}: {message}")

    def warn(self, message: str) -> None:
        super().warn(f"{self.phase}: {message}")

    def progress(self, phase: str, fraction: float) -> None:
        super().progress(self.phase, fraction)

    def point(self, iteration: int, **values: float) -> None:
        if self._series:
            super().point(iteration, **values)

    def checkpoint(self, iteration: int, model: Savable) -> None:
        pass  # its networks are not the job's model

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self.iteration = iteration
        self._phases._snapshot(iteration, state)

    def resumed(self) -> dict[str, Any] | None:
        return self._phases._partial
