"""The API's background tasks: requeue expired jobs, wake workers, send webhooks, collect garbage.

Every API runs them; each is safe to run in several places at once.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from secateur.store import fleet, leases, retention, scheduling
from secateur.store.backends import Store
from secateur.store.jobs import QUEUES
from secateur.store.periodic import every
from secateur.store.settings import DAY
from secateur_app import webhooks
from secateur_app.uploads import sweep_spool

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_tick = time.time()
        self._trusted_from = 0.0

    def requeue_expired(self) -> None:
        lease = self._store.settings.lease_seconds
        with self._store.write() as db:
            # The wall clock, because it alone runs on while a laptop sleeps. After a gap, the
            # workers have probably been cut off as well, and deserve one lease to catch up.
            now = time.time()
            if now - self._last_tick > lease / 2:
                self._trusted_from = now + lease
            self._last_tick = now
            if now < self._trusted_from:
                return
            for job in leases.expired(db):
                leases.requeue(db, job, "lapse", "its worker stopped answering")
                log.warning("%s: its lease expired", job.id, extra={"fields": {"job_id": job.id}})

    def wake_workers(self) -> None:
        with self._store.read() as db:
            waiting = [queue for queue in QUEUES if scheduling.has_runnable(db, queue)]
            workers = len(fleet.alive(db)) if waiting else 0
        for queue in waiting:
            # Only into an empty queue, or wake-ups would pile up where no worker listens.
            # One for each worker, because those that are busy take theirs and do nothing.
            if not self._store.broker.depth(queue):
                self._store.broker.wake(queue, max(workers, 1))

    def collect(self) -> None:
        sweep_spool(self._store.settings)
        self._store.collect()
        if reserve := self._store.database.reserve:
            reserve.refill()

    def expire_checkpoints(self) -> None:
        if (days := self._store.settings.checkpoint_days) is not None:
            while self._store.free(lambda db: retention.expire_checkpoints(db, days * DAY)):
                pass

    @contextmanager
    def running(self) -> Iterator[None]:
        """A thread for each chore, so that a dependency that hangs delays only its own."""
        tick = self._store.settings.tick_seconds
        with (
            every(tick, self.requeue_expired),
            every(tick, self.wake_workers),
            every(tick, lambda: webhooks.send_due(self._store)),
            every(2 * tick, self.collect),
            every(300 * tick, self.expire_checkpoints),
        ):
            yield
