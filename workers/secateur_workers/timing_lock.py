"""Keeping a worker's CPU quiet while one of its jobs times a model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from secateur_workers.process import JobProcess


class TimingLock:
    """A lock whose holder runs alone: the worker's other job processes are paused."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._present: set[JobProcess] = set()
        self._holder: JobProcess | None = None

    @contextmanager
    def shared_by(self, process: JobProcess) -> Iterator[None]:
        with self._changed:
            self._present.add(process)
            self._settle()
        try:
            yield
        finally:
            with self._changed:
                self._present.remove(process)
                self.release(process)

    def acquire(self, process: JobProcess) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._holder in (None, process))
            self._holder = process
            self._settle()

    def release(self, process: JobProcess) -> None:
        with self._changed:
            if self._holder is process:
                self._holder = None
                self._settle()
                self._changed.notify_all()

    def _settle(self) -> None:
        for process in self._present:
            paused = self._holder not in (None, process)
            if paused != process.paused:
                process.pause(paused)
