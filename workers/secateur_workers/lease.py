"""A worker's lease on a job. Every write of the attempt is fenced through it."""

import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Row

from secateur.store import leases
from secateur.store.backends import Store
from secateur.store.blob_gc import Blob
from secateur.store.errors import NotFoundError, StorageFullError, UnavailableError
from secateur.store.leases import FencedError
from secateur_workers.process import JobProcess

T = TypeVar("T")


class Drain:
    """A worker's shutdown: jobs are asked to stop, and have a little time to save their state."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None

    def begin(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._seconds

    @property
    def begun(self) -> bool:
        return self._deadline is not None

    @property
    def overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline


class Lease:
    def __init__(self, store: Store, job: Row[Any], drain: Drain) -> None:
        self.store, self.job, self.drain = store, job, drain
        self.process: JobProcess | None = None
        self._lost = threading.Event()
        self._started = time.monotonic()
        self._unrecorded: list[Blob] = []

    @property
    def out_of_time(self) -> bool:
        settings, download = self.store.settings, self.job.queue == "download"
        spent = self.job.seconds + time.monotonic() - self._started
        return spent > (settings.max_download_seconds if download else settings.max_job_seconds)

    def check(self) -> None:
        if self._lost.is_set():
            raise FencedError(self.job.id)

    def renew(self) -> None:
        """Extend the lease and tell the guard so, or else kill a job that is no longer ours."""
        elapsed = time.monotonic() - self._started
        try:
            with self.store.write() as db:
                leases.renew(db, self.job, self.store.settings.lease_seconds, elapsed)
        except FencedError:
            self._lost.set()
            if self.process:
                self.process.signal(signal.SIGKILL)
        else:
            if self.process:
                self.process.renew()

    def persist(self, action: Callable[[], T]) -> T:
        """Retry `action` while a store is down or full, until the lease or the time runs out."""
        # A file store that is starting up may deny having a file that it has.
        retry_missing_until = time.monotonic() + self.store.settings.lease_seconds
        while not self._lost.is_set():
            try:
                return action()
            except (UnavailableError, StorageFullError):
                if self.drain.overdue or self.out_of_time:
                    raise
                retry_missing_until = time.monotonic() + self.store.settings.lease_seconds
            except NotFoundError:
                if time.monotonic() > retry_missing_until:
                    raise
            self._lost.wait(self.store.settings.tick_seconds)
        raise FencedError(self.job.id)

    def write(self, change: Callable[[Connection, Row[Any]], object], **values: Any) -> None:
        """Run `change` on the job as it now is, in a transaction fenced by this attempt."""

        def transaction() -> None:
            with self.store.write() as db:
                change(db, leases.fence(db, self.job, **values))

        self.persist(transaction)
        self.tidy()

    def put(self, path: Path) -> Blob:
        """Store a file under this attempt's own prefix, and remove the local copy."""

        def store() -> Blob:
            path.stat()  # a file that is gone is no outage of the store, to be waited out
            return self.store.put(f"{self.job.id}.{self.job.attempt}", path)

        self._unrecorded.append(blob := self.persist(store))
        path.unlink(missing_ok=True)
        return blob

    def tidy(self) -> None:
        """Release for collection the blobs that this attempt stored but did not record."""
        self.store.give_up(self._unrecorded)
        self._unrecorded = []
