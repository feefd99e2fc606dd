"""The Celery worker. Its one task is a wake-up, after which it works until it finds no more."""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from celery.worker import state

from secateur.spec.service import Hardware
from secateur.store import fleet, logs
from secateur.store.backends import Store
from secateur.store.broker import WAKE, broker_queue
from secateur.store.errors import StoreError
from secateur.store.jobs import QUEUES
from secateur.store.periodic import every
from secateur.store.tables import new_id
from secateur_workers.disk import Cache, workspace
from secateur_workers.hardware import survey
from secateur_workers.lease import Drain
from secateur_workers.process import launcher
from secateur_workers.slots import Slots
from secateur_workers.supervisor import Site, Supervisor
from secateur_workers.timing_lock import TimingLock

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, worker_id: str, site: Site) -> None:
        self.id, self._site = worker_id, site
        gpus = [gpu.uuid for gpu in site.hardware.gpus]
        self._slots = Slots(site.store, self.id, site.store.settings.cpu_slots, gpus)

    def work(self) -> None:
        """Run jobs, one after another, while any is queued that a free slot suits."""
        with suppress(StoreError):  # the sweeper sends another wake-up
            while not self._site.drain.begun and (claim := self._slots.claim()):
                logged = logs.job_id.set(claim.job.id)
                try:
                    Supervisor(self._site, claim.job, claim.gpus).run()
                finally:
                    self._slots.release(claim)
                    logs.job_id.reset(logged)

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
        log.info("worker %s started: %s", self.id, _describe(hardware))
        with every(store.settings.lease_seconds / 4, self._announce):
            controller.start()
        with suppress(StoreError), store.write() as db:
            fleet.leave(db, self.id)
        return int(not self._site.drain.begun)

    def _announce(self) -> None:
        store = self._site.store
        with store.write() as db:
            seconds = store.settings.lease_seconds
            fleet.announce(db, self.id, socket.gethostname(), self._site.hardware, seconds)


def _describe(hardware: Hardware) -> str:
    return ", ".join(
        [f"{hardware.cores} cores of {hardware.cpu}", *(g.name for g in hardware.gpus)]
    )


def is_alive_here(store: Store) -> bool:
    with store.read() as db:
        return any(worker.host == socket.gethostname() for worker in fleet.alive(db))


def main(store: Store, *, attached: bool = False) -> int:
    """Work until SIGTERM or SIGINT, or, if `attached`, until standard input closes."""
    settings, hardware, worker_id = store.settings, survey(), new_id("worker")
    with workspace(settings.home / "work", worker_id) as folder:
        site = Site(
            store=store,
            hardware=hardware,
            workspace=folder,
            cache=Cache(store.blobs, settings.home / "inputs", settings.input_cache_size),
            launcher=launcher(has_gpus=bool(hardware.gpus)),
            timing_lock=TimingLock(),
            drain=Drain(settings.drain_seconds),
        )
        worker = Worker(worker_id, site)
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
