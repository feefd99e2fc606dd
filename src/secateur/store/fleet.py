"""Which workers are alive, what they can do, and what they run."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, case, func, select

from secateur.spec.errors import InvalidRequestError, MeterError
from secateur.spec.service import Hardware
from secateur.spec.speed import ENERGY_METERS
from secateur.store import demands
from secateur.store.database import now
from secateur.store.tables import jobs, workers

_ALIVE = workers.c.alive_until > now()


def announce(
    db: Connection,
    worker: str,
    host: str,
    hardware: Hardware,
    seconds: float,
    trouble: str | None = None,
    cache_bytes: int = 0,
) -> None:
    """Record a heartbeat: the worker counts as alive for the next `seconds`."""
    state: dict[str, Any] = {"seen_at": now(), "alive_until": now() + seconds, "trouble": trouble}
    state["cache_bytes"] = cache_bytes
    if not db.execute(workers.update().filter_by(id=worker).values(state)).rowcount:
        db.execute(workers.delete().where(~_ALIVE))
        new = workers.insert().values(id=worker, host=host, **state)
        db.execute(new.values(hardware=hardware, gpus=len(hardware.gpus)))


def leave(db: Connection, worker: str) -> None:
    db.execute(workers.delete().filter_by(id=worker))


def alive(db: Connection) -> Sequence[Row[Any]]:
    return db.execute(workers.select().where(_ALIVE).order_by(workers.c.id)).all()


def with_gpus(db: Connection) -> list[Hardware]:
    """The hardware of the healthy workers that have GPUs."""
    return [hardware_of(worker) for worker in alive(db) if worker.gpus and not worker.trouble]


def hardware_of(worker: Row[Any]) -> Hardware:
    return Hardware.model_validate(worker.hardware)


def check_able(db: Connection, job: Row[Any]) -> None:
    """Refuse a job that no live worker could run.

    With no worker online any is accepted, and so is one that lacks only GPUs to compute on.
    """
    lacks = [demands.lack(hardware_of(worker), job) for worker in alive(db)]
    wanted = dict(filter(None, lacks))
    if not lacks or None in lacks or "gpus" in wanted:
        return
    if "meter" in wanted:
        raise MeterError(f"no worker has an energy meter for this target. {ENERGY_METERS}")
    advice = "see what they have at /v1/workers, and start one that does or"
    if "cores" in wanted and job.request["devices"] >= job.cores:
        raise InvalidRequestError(
            f"devices: no worker has {wanted['cores']}; {advice} ask for fewer"
        )
    what = " and ".join(wanted.values())
    raise MeterError(f"target: no worker has {what}; {advice} choose another target")


def running(db: Connection) -> Sequence[Row[str, str, str, str]]:
    """Each one's `id`, `kind`, `project` and `worker`. A child goes by its parent's id and kind."""
    known_as = func.coalesce(jobs.c.parent, jobs.c.id).label("id")
    kind = case((jobs.c.kind == "child", "job"), else_=jobs.c.kind).label("kind")
    query = select(known_as, kind, jobs.c.project, jobs.c.worker)
    return db.execute(query.where(jobs.c.status == "running")).all()


def census(db: Connection) -> Sequence[Row[str, str, int, str]]:
    """For each queue and status: the count of jobs, and the id of the oldest.

    Children are left out, since a search never waits for them.
    """
    columns = (jobs.c.status, jobs.c.queue)
    query = select(*columns, func.count().label("jobs"), func.min(jobs.c.id).label("oldest"))
    return db.execute(query.where(jobs.c.kind != "child").group_by(*columns)).all()


def seconds_since_made(db: Connection, job_id: str) -> float:
    return db.scalar(select(now() - jobs.c.created_at).where(jobs.c.id == job_id)) or 0.0
