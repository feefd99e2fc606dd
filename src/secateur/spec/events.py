"""What a running job tells its caller, all through one callback.

The callback runs in the job's own thread, and stops the job by raising.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from secateur.spec.trials import TrialLog


@dataclass(frozen=True)
class Log:
    step: int | None
    """The step's place in the job, or None outside the steps."""
    message: str
    level: Literal["info", "warning"] = "info"


@dataclass(frozen=True)
class Progress:
    step: int | None
    phase: str
    fraction: float
    """How much of the whole job is done, from 0 to 1."""
    eta_seconds: float | None


@dataclass(frozen=True)
class Point:
    """Values of a step's series. A resumed job repeats the points made after its snapshot."""

    step: int
    iteration: int
    values: Mapping[str, float]


@dataclass(frozen=True)
class Tried:
    """A search's whole log: at its start, and again after each trial."""

    step: int
    log: TrialLog


class Savable(Protocol):
    def save(self, path: str | Path) -> Any: ...


@dataclass(frozen=True)
class Checkpoint:
    """A model in mid-training that the user asked to keep. Valid only during the callback."""

    step: int
    iteration: int
    model: Savable


@dataclass(frozen=True)
class Offer(Checkpoint):
    """A finished model besides the job's result: a point of a frontier, or a profile's sample.

    Its `iteration` is its place in that list of the step's result.
    """


@dataclass(frozen=True)
class Snapshot:
    """A moment from which the job could resume. Valid only during the callback.

    One is offered after every optimiser step and every finished step, and costs nothing unless
    it is saved. The caller keeps the clock.
    """

    iterations: int
    """Optimiser steps taken so far, over all of the job's steps."""
    step_finished: bool
    save: Callable[[Path], None]
    """Writes one file, for `resume`."""


@dataclass(frozen=True)
class Timing:
    """Sent before and after speed or energy is measured, so that other work can make way."""

    active: bool


Event = Log | Progress | Point | Tried | Checkpoint | Snapshot | Timing


class Reporter:
    """What a method reports to. This one discards everything; the pipeline's sends events."""

    def log(self, message: str) -> None:
        """Say what is happening."""

    def warn(self, message: str) -> None:
        """Say something that the user should also find in the result's notes."""

    def progress(self, phase: str, fraction: float) -> None:
        """Say how much of this step is done, from 0 to 1. Also the job's sign of life."""

    def point(self, iteration: int, **values: float) -> None:
        """Add to this step's series."""

    def tried(self, log: TrialLog) -> None:
        """Show all that this step's search has tried so far."""

    def checkpoint(self, iteration: int, model: Savable) -> None:
        """Hand over a model to keep."""

    def offer(self, index: int, model: Savable) -> None:
        """Hand over a finished model that the step's result lists at this place."""

    def snapshot(self, iteration: int, state: Callable[[], dict[str, Any]]) -> None:
        """Offer the state, in tensors and plain values, from which this step could go on.

        A resumed step is called with the same input model as at first, and with this state.
        """

    def timing(self) -> AbstractContextManager[None]:
        """Measure speed or energy inside this block."""
        return nullcontext()

    def resumed(self) -> dict[str, Any] | None:
        """The state to go on from, where this step was interrupted."""
        return None
