"""A worker's job slots: one for checks of uploads, some for the CPU, and one for each GPU."""

import threading
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from secateur.store import fleet, leases
from secateur.store.backends import Store
from secateur.store.leases import Lane


@dataclass(frozen=True)
class Claim:
    job: Row[Any]
    lane: str
    slots: list[str]

    @property
    def gpus(self) -> list[str]:
        return self.slots if self.lane == "gpu" else []


class Slots:
    def __init__(self, store: Store, worker: str, cpus: int, gpus: list[str]) -> None:
        self._store, self._worker, self._gpus = store, worker, len(gpus)
        self._free = {"check": ["check"], "gpu": list(gpus), "cpu": ["cpu"] * cpus}
        self._lock = threading.Lock()
        self.count = sum(map(len, self._free.values()))

    def claim(self) -> Claim | None:
        """Take the oldest job that a free slot suits."""
        with self._lock:
            for name, free in self._free.items():
                if free and (job := self._claim(name)):
                    count = job.gpus if name == "gpu" else 1
                    return Claim(job, name, [free.pop(0) for _ in range(count)])
        return None

    def release(self, claim: Claim) -> None:
        with self._lock:
            self._free[claim.lane] += claim.slots

    def _claim(self, name: str) -> Row[Any] | None:
        store = self._store
        while True:
            with store.read() as db:
                if name == "check":
                    lane = Lane(["check"])
                elif name == "gpu":
                    lane = Lane(["cuda", "auto"], self._gpus, free_gpus=len(self._free[name]))
                else:
                    lane = Lane(["cpu", "auto"], fleet_gpus=max(self._gpus, fleet.size(db)[1]))
                job_id = leases.candidate(db, lane)
            if job_id is None:
                return None
            with store.write() as db:
                if job := leases.claim(db, job_id, self._worker, store.settings.lease_seconds):
                    return job
