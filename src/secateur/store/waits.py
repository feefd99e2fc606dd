"""What queued jobs wait for, in words, and how many are ahead of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from secateur.spec.service import Hardware
from secateur.store import demands, scheduling
from secateur.store.fleet import alive, hardware_of
from secateur.store.projects import AT_LIMIT
from secateur.store.tables import assets, needs, projects

_AT_THEIR_LIMIT = select(projects.c.name, projects.c.max_running).where(AT_LIMIT)


class Wait(NamedTuple):
    reason: str
    ahead: int


def of(db: Connection, listed: Sequence[Row[Any]]) -> dict[str, Wait]:
    """By id, for those of the `listed` jobs that are queued."""
    queued = [job for job in listed if job.status == "queued"]
    if not queued:
        return {}
    checking = select(needs).join(assets).where(assets.c.status == "checking")
    rows = db.execute(checking.where(needs.c.job_id.in_([job.id for job in queued])))
    unchecked = {row.job_id: f"the check of {row.asset_id}" for row in rows}
    limited = {
        name: f"its project to run fewer jobs than its limit of {limit}"
        for name, limit in db.execute(_AT_THEIR_LIMIT)
    }
    fleet = [(hardware_of(worker), worker.trouble) for worker in alive(db)]
    reasons = {
        j.id: _reason(j, unchecked.get(j.id) or limited.get(j.project), fleet) for j in queued
    }

    of_gpus = ("cuda", "auto") if any(hardware.gpus for hardware, _ in fleet) else ("cuda",)
    ahead: dict[str, int] = {}
    for lane in ("cpu", "gpu"):
        if alike := [job for job in queued if (job.queue in of_gpus) == (lane == "gpu")]:
            ahead |= scheduling.count_ahead(db, lane, alike)
    return {job: Wait(reason, ahead[job]) for job, reason in reasons.items()}


def _reason(job: Row[Any], hold: str | None, fleet: list[tuple[Hardware, str | None]]) -> str:
    gpus = demands.gpus_in_words(job.gpus)
    if job.queue == "cuda" and all(job.gpus > len(hardware.gpus) for hardware, _ in fleet):
        return f"a worker with {gpus}; none is online"
    if not fleet:
        return "a worker; none is online (start one with `secateur worker`)"
    lacks = [demands.lack(hardware, job) for hardware, _ in fleet]
    if None not in lacks:
        return f"a worker with {' and '.join(dict(filter(None, lacks)).values())}; none is online"
    able = [worker for worker, lack in zip(fleet, lacks, strict=True) if lack is None]
    healthy = [hardware for hardware, trouble in able if not trouble]
    if not healthy:
        return f"a healthy worker; one is online, but {able[0][1]}"
    if hold:
        return hold
    if job.queue != "cpu" and any(job.gpus <= len(hardware.gpus) for hardware in healthy):
        return f"{gpus} to come free"
    return "a CPU slot to come free"
