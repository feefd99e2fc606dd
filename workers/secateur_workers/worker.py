"""The Celery worker. Its one task is a wake-up, after which it works until it finds no more."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from celery.worker import state

from secateur.settings import read_settings
from secateur.spec.service import Hardware
from secateur.store import fleet, logs, scheduling
from secateur.store.backends import Store
from secateur.store.broker import WAKE, broker_queue
from secateur.store.errors import StoreError
from secateur.store.jobs import QUEUES
from secateur.store.periodic import every
from secateur.store.settings import DAY
from secateur.store.tables import new_id
from secateur_workers.disk import InputCache, Workspace
from secateur_workers.hardware import survey
from secateur_workers.health import Health
from secateur_workers.launcher import Launcher
from secateur_workers.lease import Drain
from secateur_workers.slots import Slots
from secateur_workers.supervisor import Site, Supervisor
from secateur_workers.timing_lock import TimingLock
from secateur_workers.turn import Turn

log = logging.getLogger(__name__)

_UNASKED_TICKS = 3


class Worker:
    def __init__(self, worker_id: str, site: Site) -> None:
        self.id, self._site = worker_id, site
        self._slots = Slots(site.store, self.id, site.store.settings.cpu_slots, site.hardware)
        self._announced: tuple[str | None, float] = (None, 0.0)
        """The trouble that was last announced, and when the next heartbeat is due."""
        self._cache_bytes = 0

    @property
    def trouble(self) -> str | None:
        """Why it claims no jobs."""
        return self._site.health.trouble

    def work(self) -> None:
        """Run jobs, one after another, while any is queued that a free slot suits."""
        with suppress(StoreError):  # the sweeper sends another wake-up
            while self._is_ready() and (claim := self._slots.claim()):
                logged = logs.job_id.set(claim.job.id)
                try:
                    turn = Turn(self._site.store.settings, self._slots, claim)
                    Supervisor(self._site, claim.job, claim.gpus, turn).run()
                finally:
                    self._slots.release(claim)
                    logs.job_id.reset(logged)

    def _is_ready(self) -> bool:
        return self._site.health.check() and not self._site.drain.begun

    def stop(self, *_: object) -> None:
        self._site.drain.begin()
        state.should_stop = 0

    def run(self) -> int:
        """Take wake-ups until `stop`, and give an exit status."""
        store, hardware = self._site.store, self._site.hardware
        celery = store.broker.celery
        celery.set_default()  # where the pool's threads look tasks up

        @celery.task(name=WAKE, shared=False)  # type: ignore[untyped-decorator]
        def wake() -> None:
            self.work()

        controller = celery.WorkController(
            hostname=self.id,
            queues=[broker_queue(queue) for queue in QUEUES if hardware.gpus or queue != "cuda"],
            pool_cls="threads",
            # The spare thread takes the wake-ups that find no free slot, so none ever waits
            # behind a long job, and when Celery acknowledges them is of no consequence.
            concurrency=self._slots.count + 1,
            prefetch_multiplier=0,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )

        def look_unasked() -> None:
            """A busy worker that polls the broker first can take every wake-up, again and again."""
            with store.read() as db:
                waiting = any(scheduling.has_runnable(db, queue) for queue in QUEUES)
            if waiting and not self._site.drain.begun:
                controller.pool.apply_async(self.work, callback=lambda _: None)

        log.info("worker %s started: %s", self.id, _describe(hardware))
        tick = store.settings.tick_seconds
        with (
            every(tick, self._announce),
            every(tick, self._site.health.check),
            every(_UNASKED_TICKS * tick, look_unasked),
            every(30 * tick, self._tidy_cache),
        ):
            controller.start()
        with suppress(StoreError), store.write() as db:
            fleet.leave(db, self.id)
        return int(not self._site.drain.begun)

    def _tidy_cache(self) -> None:
        self._cache_bytes = self._site.cache.expire(self._site.store.settings.cache_days * DAY)

    def _announce(self) -> None:
        site, (told, due) = self._site, self._announced
        trouble, seconds = self.trouble, site.store.settings.lease_seconds
        if trouble == told and time.monotonic() < due:
            return
        with site.store.write() as db:
            host = socket.gethostname()
            fleet.announce(db, self.id, host, site.hardware, seconds, trouble, self._cache_bytes)
        self._announced = trouble, time.monotonic() + seconds / 5


def _describe(hardware: Hardware) -> str:
    return ", ".join(
        [f"{hardware.cores} cores of {hardware.cpu}", *(g.name for g in hardware.gpus)]
    )


def trouble_here(store: Store) -> str | None:
    """Why this host has no healthy worker, or None if it has one."""
    with store.read() as db:
        troubles = [w.trouble for w in fleet.alive(db) if w.host == socket.gethostname()]
    if not troubles:
        return "no worker on this host has reported within its lease"
    return None if None in troubles else troubles[0]


@contextmanager
def open_worker(store: Store, hardware: Hardware) -> Iterator[Worker]:
    settings, worker_id = store.settings, new_id("worker")
    engine_cache = read_settings().cache_dir or settings.home / "cache"
    cache = InputCache(
        store.blobs, settings.home / "inputs", settings.input_cache_size, engine_cache
    )
    launcher = Launcher(has_gpus=bool(hardware.gpus))
    with closing(Workspace(settings.home / "work", worker_id)) as workspace:
        site = Site(
            store=store,
            hardware=hardware,
            workspace=workspace,
            cache=cache,
            launcher=launcher,
            health=Health(settings, workspace, cache, launcher),
            timing_lock=TimingLock(),
            drain=Drain(settings.drain_seconds),
        )
        yield Worker(worker_id, site)


def main(store: Store, *, attached: bool = False) -> int:
    """Work until SIGTERM or SIGINT, or, if `attached`, until standard input closes."""
    found = survey()
    for problem in found.problems:
        log.warning("%s", problem)
    with open_worker(store, found.hardware) as worker:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, worker.stop)
        if attached:
            threading.Thread(target=_stop_at_end_of_input, args=[worker], daemon=True).start()
        return worker.run()


def _stop_at_end_of_input(worker: Worker) -> None:
    # Unbuffered: a daemon thread must hold no lock of sys.stdin when the interpreter exits.
    while os.read(sys.stdin.fileno(), 1024):
        pass
    worker.stop()
