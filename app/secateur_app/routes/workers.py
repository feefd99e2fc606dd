"""`/v1/workers`."""

from fastapi import APIRouter, Response

from secateur.spec.service import Page, WorkerInfo
from secateur.store import fleet
from secateur.store.database import moment
from secateur_app.access import Caller
from secateur_app.bodies import reply

router = APIRouter(tags=["workers"])


@router.get("/workers", response_model=Page[WorkerInfo])
def list_workers(caller: Caller) -> Response:
    """Every live worker, with its health, its hardware and what it runs."""
    with caller.store.read() as db:
        workers, running = fleet.alive(db), fleet.running(db)
    listed = []
    for worker in workers:
        jobs = [job for job in running if job.worker == worker.id]
        own = [job for job in jobs if job.project == caller.project]
        listed.append(
            {
                "id": worker.id,
                "host": worker.host,
                "healthy": worker.trouble is None,
                "trouble": worker.trouble,
                "hardware": worker.hardware,
                "running": len(jobs),
                "jobs": [job.id for job in own if job.kind == "job"],
                "checks": [job.id for job in own if job.kind == "check"],
                "seen_at": moment(worker.seen_at),
            }
        )
    return reply({"data": listed, "has_more": False})
