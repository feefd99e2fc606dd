"""Fair shares: a free slot goes to the project that has used least of its kind lately.

Within a project, jobs go by priority and then by age. A choice takes one step along an index for
each project, so its cost does not grow with the number of jobs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import floor
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, exists, func, select, tuple_

from secateur.spec.service import Hardware
from secateur.store import demands
from secateur.store.database import now, upsert
from secateur.store.projects import AT_LIMIT
from secateur.store.tables import assets, jobs, needs, projects, usage

LANES = {
    "check": ("check",),
    "download": ("download",),
    "gpu": ("cuda", "auto"),
    "cpu": ("cpu", "auto"),
}
"""The kinds of slot, and the queues that each serves."""

_MEMORY_SECONDS = 3600
"""Use fades: what lies this far back counts for half, or somewhat less in a busy project."""

_RECENT = usage.c.seconds * _MEMORY_SECONDS / (_MEMORY_SECONDS + now() - usage.c.as_of)
_LOAD = func.coalesce(_RECENT, 0) / projects.c.weight
_TURN = (jobs.c.nice, jobs.c.id)

_UNCHECKED_INPUT = exists().where(
    needs.c.job_id == jobs.c.id, needs.c.asset_id == assets.c.id, assets.c.status == "checking"
)
_RUNNABLE = (jobs.c.status == "queued") & ~_UNCHECKED_INPUT


@dataclass(frozen=True)
class Lane:
    """The work that one kind of slot on a worker may take."""

    name: str
    hardware: Hardware
    free_gpus: int = 0
    rivals: Sequence[Hardware] = ()
    """Workers with GPUs. CPU slots take only the `auto` jobs that none of them can."""

    def suits(self, queue: str) -> ColumnElement[bool]:
        own = demands.met_by(self.hardware, on_gpus=self.name == "gpu")
        rivals = self.rivals if queue == "auto" else ()
        return and_(jobs.c.queue == queue, own, *(~demands.met_by(r, on_gpus=True) for r in rivals))


class _Standing(NamedTuple):
    """In this order, the least is served first."""

    load: float
    heads: list[str]
    """The project's first job in each queue, oldest first."""
    project: str


def charge(db: Connection, job: Row[Any], seconds: float) -> None:
    """Count time that a running job has held its slot, or each of its GPUs."""
    seconds *= job.gpus if job.lane == "gpu" else 1
    new = upsert(db, usage).values(project=job.project, lane=job.lane, seconds=seconds, as_of=now())
    added = {"seconds": _RECENT + seconds, "as_of": now()}
    db.execute(new.on_conflict_do_update(index_elements=["project", "lane"], set_=added))


def next_job(db: Connection, lane: Lane) -> Row[str, str, int, str] | None:
    """One that needs more GPUs than are free is not overtaken while it is its project's turn."""
    first = min(_standings(db, lane), default=None)
    if first is None:
        return None
    heads = select(*jobs.c["id", "project", "gpus", "kind"]).where(jobs.c.id.in_(first.heads))
    job = db.execute(heads.order_by(*_TURN)).first()
    return None if job is None or (lane.name == "gpu" and job.gpus > lane.free_gpus) else job


def must_yield(db: Connection, lane: Lane, running: Row[Any]) -> bool:
    """Whether its slot, if it were free, would go to a project that has none and has used less."""
    waiting = next_job(db, lane)
    if waiting is None or waiting.project == running.project:
        return False
    busy = select(jobs.c.id).filter_by(project=waiting.project, status="running", lane=lane.name)
    return db.scalar(busy.limit(1)) is None and _has_used_less(
        db, lane, waiting.project, running.project
    )


def is_outranked(db: Connection, lane: Lane, child: Row[Any], *, by_children: bool) -> bool:
    """Whether a job that waits would get this slot, if the child had to ask for it again."""
    own = select(jobs.c.id).where(_RUNNABLE, jobs.c.project == child.project, jobs.c.kind == "job")
    own = own.where(jobs.c.nice <= child.nice).limit(1)
    if any(db.scalar(own.where(lane.suits(queue))) for queue in LANES[lane.name]):
        return True
    waiting = next_job(db, lane)
    if waiting is None or (waiting.kind == "child" and not by_children):
        return False
    return _has_used_less(db, lane, waiting.project, child.project)


def _has_used_less(db: Connection, lane: Lane, project: str, other: str) -> bool:
    loads = {row.name: row.load for row in db.execute(_loads(lane.name))}
    return bool(loads[project] < loads[other])


def has_runnable(db: Connection, queue: str) -> bool:
    return db.scalar(select(jobs.c.id).where(_RUNNABLE, jobs.c.queue == queue).limit(1)) is not None


def count_ahead(db: Connection, lane: str, queued: Iterable[Row[Any]]) -> dict[str, int]:
    """By id, how many queued jobs would start before each of these if all took equally long."""
    waiting = (jobs.c.status == "queued") & jobs.c.queue.in_(LANES[lane])
    places: dict[str, dict[str, int]] = defaultdict(dict)
    in_order = sorted(queued, key=lambda job: (job.project, job.nice, job.id))
    for project, listed in groupby(in_order, lambda job: job.project):
        own = select(func.count()).where(waiting, jobs.c.project == project)
        place, rest = 0, own
        for job in listed:  # each count goes on where the last one ended
            place += db.execute(rest.where(tuple_(*_TURN) < (job.nice, job.id))).scalar_one()
            places[project][job.id] = place
            rest = own.where(tuple_(*_TURN) >= (job.nice, job.id))

    weights = db.scalars(select(projects.c.weight)).all()
    deepest = max(max(each.values()) for each in places.values())
    # No project's queue is counted further than it could get ahead.
    some = select(jobs.c.id).where(waiting, jobs.c.project == projects.c.name).correlate(projects)
    counted = some.limit(floor(deepest * max(weights) / min(weights)) + 1).subquery()
    length = select(func.count()).select_from(counted).scalar_subquery().label("length")
    every = {
        row.name: row for row in db.execute(_loads(lane).add_columns(projects.c.weight, length))
    }

    def turns(other: Row[Any], own: Row[Any], place: int) -> int:
        return min(other.length, floor(place * other.weight / own.weight) + (other.load < own.load))

    return {
        job: place
        + sum(turns(row, every[project], place) for row in every.values() if row.name != project)
        for project, listed in places.items()
        for job, place in listed.items()
    }


def _loads(lane: str) -> Select[str, Any]:
    """Each project's recent use of one kind of slot, over its weight."""
    of_lane = (usage.c.project == projects.c.name) & (usage.c.lane == lane)
    return select(projects.c.name, _LOAD.label("load")).outerjoin_from(projects, usage, of_lane)


def _standings(db: Connection, lane: Lane) -> Iterable[_Standing]:
    """Of the projects that have a job for this lane, and may start it."""
    own = select(jobs.c.id).where(_RUNNABLE, jobs.c.project == projects.c.name).correlate(projects)
    firsts = (own.where(lane.suits(queue)).order_by(*_TURN).limit(1) for queue in LANES[lane.name])
    query = _loads(lane.name).add_columns(*(first.scalar_subquery() for first in firsts))
    if lane.name in ("cpu", "gpu"):
        query = query.where(~AT_LIMIT)
    for project, load, *heads in db.execute(query):
        if any(heads):
            yield _Standing(load, sorted(filter(None, heads)), project)
