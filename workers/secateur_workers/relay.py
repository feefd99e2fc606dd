"""The pipeline's event callback in a job process: forwards events, and schedules snapshots."""

import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from secateur.spec.events import (
    Checkpoint,
    Event,
    Offer,
    Point,
    Progress,
    Savable,
    Snapshot,
    Timing,
)
from secateur_workers.messages import CheckpointSaved, Message, Order, Product, SnapshotSaved

_PROGRESS_SECONDS = 0.25
_SAVING_SHARE = 0.05
"""The most of a job's time that snapshots by the clock may take."""

Writer = Callable[[Savable, Path], Product]


class Suspended(BaseException):
    """Stops the job for a shutdown. Not an `Exception`, so that the engine never catches it."""


class Relay:
    def __init__(self, order: Order, pipe: Connection, keep: Writer, deliver: Writer) -> None:
        self._order, self._pipe, self._keep, self._deliver = order, pipe, keep, deliver
        self._sending = threading.Lock()
        self._files = 0
        self._progress_due = 0.0
        self._phase: tuple[int | None, str] | None = None
        self._snapshot_due = time.monotonic() + order.snapshot_seconds
        self._last_snapshot: Path | None = None
        self._unsaved = False
        self._stopping = False

    def stop(self, *_: object) -> None:
        """Have the job end at the next moment at which no training is lost."""
        self._stopping = True

    def __call__(self, event: Event) -> None:
        match event:
            case Snapshot():
                self._snapshot(event)
            case Offer(step, index, model):
                self.send(CheckpointSaved(self._deliver(model, self.new_path()), step, index, True))
            case Checkpoint(step, iteration, model):
                self.send(CheckpointSaved(self._keep(model, self.new_path()), step, iteration))
            case Point(step, iteration, values):
                self.send(Point(step, iteration, {k: float(v) for k, v in values.items()}))
                self._unsaved = True  # even just after a snapshot: this is a step beyond it
            case Progress(phase="done"):
                pass  # only the steps are: the files have yet to be written and stored
            case Progress():
                self._progress(event)
            case Timing():
                self.ask(event)
                return
            case _:
                self.send(event)
        if self._stopping and not self._unsaved:
            raise Suspended

    def send(self, message: Message) -> None:
        with self._sending:
            self._pipe.send(message)

    def ask(self, message: Message) -> Any:
        self.send(message)
        return self._pipe.recv()

    def save_next_snapshot(self) -> None:
        self._snapshot_due, self._last_snapshot = 0.0, None

    def _progress(self, event: Progress) -> None:
        now, phase = time.monotonic(), (event.step, event.phase)
        if now >= self._progress_due or phase != self._phase:
            self._progress_due, self._phase = now + _PROGRESS_SECONDS, phase
            self.send(event)

    def _snapshot(self, offer: Snapshot) -> None:
        start = time.monotonic()
        # The supervisor removes a file once it is stored; until then, another would only pile up.
        due = start >= self._snapshot_due and not (
            self._last_snapshot and self._last_snapshot.exists()
        )
        self._unsaved = not (due or offer.step_finished or self._stopping)
        if self._unsaved:
            return
        self._last_snapshot = self.new_path()
        offer.save(self._last_snapshot)
        self.send(SnapshotSaved(self._last_snapshot, offer.iterations))
        end = time.monotonic()
        self._snapshot_due = end + max(self._order.snapshot_seconds, (end - start) / _SAVING_SHARE)

    def new_path(self) -> Path:
        self._files += 1
        return self._order.folder / f"saved-{self._files}"
