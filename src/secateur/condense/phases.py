"""A step that is a row of phases, each of which reports and resumes like a step of its own."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from secateur.spec.events import Reporter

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
        """What `work` gives, in tensors and plain values. Its points are kept only as `series`."""
        if name not in self._results:
            phase = _Phase(self, name, series)
            phase.progress(name, 0)
            self._results[name] = work(phase)
            self._iterations += phase.iteration
            self._partial = None
        return self._results[name]

    def _progress(self, name: str, fraction: float) -> None:
        done = sum(self._efforts[finished] for finished in self._results)
        done += fraction * self._efforts[name]
        self._reporter.progress(name, min(1.0, done / sum(self._efforts.values())))

    def _snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self._reporter.snapshot(
            self._iterations + iteration,
            lambda: {"results": self._results, "iterations": self._iterations, "partial": state()},
        )


class _Phase(Reporter):
    def __init__(self, phases: Phases, name: str, series: bool) -> None:
        self._phases, self._name, self._series = phases, name, series
        self.iteration = 0

    def log(self, message: str) -> None:
        self._phases._reporter.log(f"{self._name}: {message}")

    def warn(self, message: str) -> None:
        self._phases._reporter.warn(f"{self._name}: {message}")

    def progress(self, phase: str, fraction: float) -> None:
        self._phases._progress(self._name, fraction)

    def point(self, iteration: int, **values: float) -> None:
        if self._series:
            self._phases._reporter.point(iteration, **values)

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        self.iteration = iteration
        self._phases._snapshot(iteration, state)

    def resumed(self) -> dict[str, Any] | None:
        return self._phases._partial
