"""Which workers are alive, what they run, and what queued jobs wait for."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select

from secateur.spec.errors import MeterError
from secateur.spec.jobs import Job
from secateur.spec.service import Hardware
from secateur.spec.speed import ENERGY_METERS
from secateur.store.database import now
from secateur.store.tables import assets, jobs, needs, workers

_ALIVE = workers.c.alive_until > now()
_SIZE = select(func.count(), func.coalesce(func.max(workers.c.gpus), 0)).where(_ALIVE)


def announce(db: Connection, worker: str, host: str, hardware: Hardware, seconds: float) -> None:
    """Record a heartbeat: the worker counts as alive for the next `seconds`."""
    times = {"seen_at": now(), "alive_until": now() + seconds}
    if not db.execute(workers.update().filter_by(id=worker).values(times)).rowcount:
        db.execute(workers.delete().where(~_ALIVE))
        new = workers.insert().values(id=worker, host=host, **times)
        db.execute(new.values(hardware=hardware, gpus=len(hardware.gpus)))


def leave(db: Connection, worker: str) -> None:
    db.execute(workers.delete().filter_by(id=worker))


def alive(db: Connection) -> Sequence[Row[Any]]:
    return db.execute(workers.select().where(_ALIVE).order_by(workers.c.id)).all()


def size(db: Connection) -> tuple[int, int]:
    """How many workers are alive, and the most GPUs that one of them has."""
    count, gpus = db.execute(_SIZE).one()
    return count, gpus


def check_target(db: Connection, job: Job) -> None:
    """Refuse a target that no live worker can measure. With no worker online, accept any."""
    fleet = [Hardware.model_validate(row.hardware) for row in alive(db)] if job.meters else []
    target, cuda = job.target, job.target.device == "cuda"
    able = [each for each in fleet if each.cores >= target.threads and (each.gpus or not cuda)]
    if fleet and not able:
        raise MeterError(
            f"target: no worker has {'a GPU and ' * cuda}{target.threads} core(s); see what they "
            "have at /v1/workers, and start one that does or choose another target"
        )
    meter = "nvml" if cuda else "rapl"
    if fleet and "energy" in job.meters and not any(meter in each.meters for each in able):
        raise MeterError(f"no worker has an energy meter for this target. {ENERGY_METERS}")


def running(db: Connection) -> Sequence[Row[str, str, str]]:
    query = select(jobs.c.id, jobs.c.project, jobs.c.worker)
    return db.execute(query.filter_by(status="running", kind="job")).all()


def census(db: Connection) -> Sequence[Row[str, str, int, str]]:
    """For each queue and status: the count of jobs, and the id of the oldest."""
    columns = (jobs.c.status, jobs.c.queue)
    query = select(*columns, func.count().label("jobs"), func.min(jobs.c.id).label("oldest"))
    return db.execute(query.group_by(*columns)).all()


def seconds_since_made(db: Connection, job_id: str) -> float:
    return db.scalar(select(now() - jobs.c.created_at).where(jobs.c.id == job_id)) or 0.0


def waits(db: Connection, listed: Sequence[Row[Any]]) -> dict[str, str]:
    """What each of the `listed` jobs that is queued waits for, by job id."""
    queued = {job.id: job for job in listed if job.status == "queued"}
    if not queued:
        return {}
    checking = select(needs).join(assets).where(assets.c.status == "checking")
    rows = db.execute(checking.where(needs.c.job_id.in_(list(queued))))
    unchecked = {row.job_id: row.asset_id for row in rows}
    count, gpus = size(db)
    return {name: _wait(job, unchecked.get(name), count, gpus) for name, job in queued.items()}


def _wait(job: Row[Any], unchecked: str | None, alive: int, gpus: int) -> str:
    wanted = "a GPU" if job.gpus == 1 else f"{job.gpus} GPUs"
    if job.queue == "cuda" and job.gpus > gpus:
        return f"a worker with {wanted}; none is online"
    if not alive:
        return "a worker; none is online (start one with `secateur worker`)"
    if unchecked:
        return f"the check of {unchecked}"
    if job.queue != "cpu" and job.gpus <= gpus:
        return f"{wanted} to come free"
    return "a CPU slot to come free"
