"""A worker's job slots: for checks of uploads, for downloads, for the CPU, and one for each GPU."""

import threading
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from secateur.spec.service import Hardware
from secateur.store import fleet, leases, scheduling
from secateur.store.backends import Store
from secateur.store.scheduling import Lane

_DOWNLOADS = 4


@dataclass(frozen=True)
class Claim:
    job: Row[Any]
    lane: str
    slots: list[str]

    @property
    def gpus(self) -> list[str]:
        return self.slots if self.lane == "gpu" else []


class Slots:
    def __init__(self, store: Store, worker: str, cpus: int, hardware: Hardware) -> None:
        self._store, self._worker, self._hardware = store, worker, hardware
        self._free = {
            "check": ["check"],
            "download": ["download"] * _DOWNLOADS,
            "gpu": [gpu.uuid for gpu in hardware.gpus],
            "cpu": ["cpu"] * cpus,
        }
        self._lock = threading.Lock()
        self.count = sum(map(len, self._free.values()))

    def claim(self) -> Claim | None:
        """Take the job whose turn it is, of those that a free slot suits."""
        with self._lock:
            for name, free in self._free.items():
                if free and (job := self._claim(name)):
                    count = job.gpus if name == "gpu" else 1
                    return Claim(job, name, [free.pop(0) for _ in range(count)])
        return None

    def release(self, claim: Claim) -> None:
        with self._lock:
            self._free[claim.lane] += claim.slots

    def is_wanted(self, claim: Claim) -> bool:
        """Whether a running job should make way for another project."""
        with self._store.read() as db:
            lane = self._lane(db, claim.lane, more_gpus=len(claim.gpus))
            return scheduling.must_yield(db, lane, claim.job)

    def is_outranked(self, claim: Claim, by_children: bool) -> bool:
        """Whether a child should give up its slot before its next trial."""
        with self._store.read() as db:
            lane = self._lane(db, claim.lane, more_gpus=len(claim.gpus))
            return scheduling.is_outranked(db, lane, claim.job, by_children=by_children)

    def _claim(self, name: str) -> Row[Any] | None:
        store, seconds = self._store, self._store.settings.lease_seconds
        while True:
            with store.read() as db:
                chosen = scheduling.next_job(db, self._lane(db, name))
            if chosen is None:
                return None
            with store.write() as db:
                if job := leases.claim(db, chosen.id, self._worker, name, seconds):
                    return job

    def _lane(self, db: Connection, name: str, more_gpus: int = 0) -> Lane:
        # Its own GPUs too, which the database may not list yet.
        rivals = [self._hardware, *fleet.with_gpus(db)] if name == "cpu" else []
        return Lane(name, self._hardware, len(self._free["gpu"]) + more_gpus, rivals)
