"""`/v1/jobs`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
import pydantic_core
from fastapi import APIRouter, BackgroundTasks, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from secateur.spec.service import (
    UNFINISHED,
    JobEvent,
    JobInfo,
    JobRequest,
    JobStatus,
    MetricPoint,
    ModelInfo,
    Page,
)
from secateur.store import assets, fleet, jobs, journal, logs
from secateur.store.errors import StoreError
from secateur.store.paging import Window
from secateur_app import openapi, views
from secateur_app.access import Caller, look_up, project_of
from secateur_app.bodies import (
    LAST_NUMBER,
    IdempotencyKey,
    IdWindow,
    NamePart,
    NumberWindow,
    read_json,
    reply,
    reply_page,
)
from secateur_app.problems import RefusedError

router = APIRouter(prefix="/jobs", tags=["jobs"])

_POLL_SECONDS = 0.5
_KEEPALIVE_SECONDS = 15


def _view(db: Connection, row: Row[Any]) -> views.View:
    return views.job(row, fleet.waits(db, [row]))


@router.get("/{id}", response_model=JobInfo, openapi_extra=openapi.PATH_ID)
async def get_job(request: Request) -> Response:
    # The key is checked by `Polls`, in the same visit to the database that reads the job.
    return reply(await request.app.state.polls.job(request, request.path_params["id"]))


@router.post(
    "", status_code=202, response_model=JobInfo, openapi_extra=openapi.json_body(JobRequest)
)
async def submit_job(
    request: Request,
    caller: Caller,
    afterwards: BackgroundTasks,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Queue a job. Its inputs may still be `checking`."""
    body = await read_json(request)

    def submit() -> tuple[Row[Any], views.View]:
        job = JobRequest.parse(body)
        with caller.store.write() as db:
            row = jobs.submit(db, caller.admission(idempotency_key), job)
            return row, _view(db, row)

    row, view = await run_in_threadpool(submit)
    logs.job_id.set(row.id)
    afterwards.add_task(caller.store.wake, row.queue)
    return reply(view, 202, f"/v1/jobs/{row.id}")


@router.get("", response_model=Page[JobInfo])
def list_jobs(
    caller: Caller, window: IdWindow, status: JobStatus | None = None, name: NamePart = None
) -> Response:
    """Newest first."""
    with caller.store.read() as db:
        page = jobs.page(db, caller.project, window, status, name)
        waits = fleet.waits(db, page[0])
    return reply_page(page, lambda row: views.job(row, waits))


@router.post("/{id}/cancel", response_model=JobInfo)
def cancel_job(caller: Caller, id: str) -> Response:
    """Repeatable. A job that has already ended stays as it is."""
    with caller.store.write() as db:
        return reply(_view(db, jobs.cancel(db, caller.project, id)))


@router.delete("/{id}", status_code=204)
def delete_job(caller: Caller, id: str) -> None:
    """Delete a job that has ended, with its log and series. The models that it made stay."""
    with caller.store.write() as db:
        jobs.delete(db, caller.project, id)


@router.get("/{id}/metrics", response_model=Page[MetricPoint])
def list_metrics(caller: Caller, id: str, window: NumberWindow) -> Response:
    """The series of every step, oldest first."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
        return reply_page(journal.read_points(db, job.id, window), views.point)


@router.get("/{id}/checkpoints", response_model=Page[ModelInfo])
def list_checkpoints(caller: Caller, id: str, window: IdWindow) -> Response:
    """The models that `checkpoint_every` saved, oldest first."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
        return reply_page(assets.checkpoints(db, job.id, window), views.asset)


@router.get("/{id}/events", response_model=Page[JobEvent])
def list_events(caller: Caller, id: str, window: NumberWindow) -> Response:
    """The job's log, oldest first."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
        return reply_page(journal.read_log(db, job.id, window), views.event)


@router.get("/{id}/events/stream", **openapi.EVENT_STREAM)
def stream_events(
    request: Request,
    caller: Caller,
    id: str,
    after: Annotated[int, Query(ge=0, le=LAST_NUMBER)] = 0,
    last_event_id: Annotated[int, Header(ge=0, le=LAST_NUMBER)] = 0,
) -> Response:
    """Server-sent events: each line of the log, `progress` when that changes, and last `end`."""
    with caller.store.read() as db:
        jobs.get(db, caller.project, id)  # here, while a 404 can still be sent
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    stream = _follow(request, id, max(after, last_event_id))
    return StreamingResponse(stream, headers=headers, media_type="text/event-stream")


async def _follow(request: Request, job_id: str, after: int) -> AsyncIterator[bytes]:
    def look(db: Connection) -> tuple[views.View, list[Row[Any]], bool]:
        # The job before its log, so that no line of a job that has ended can be missed.
        job = _view(db, jobs.get(db, project_of(db, request), job_id))
        return job, *journal.read_log(db, job_id, Window(500, after))

    progress, spoke = None, anyio.current_time()
    while not request.app.state.closing():
        try:
            job, lines, more = await look_up(request.app.state.store, look)
        except (StoreError, RefusedError):
            return  # the client connects again, and is then told what is wrong
        frames = [_frame(f"id: {line.id}", views.event(line)) for line in lines]
        after = lines[-1].id if lines else after
        if job["status"] not in UNFINISHED and not more:
            yield b"".join([*frames, _frame("event: end", job)])
            return
        if job["progress"] != progress:
            progress = job["progress"]
            frames.append(_frame("event: progress", progress))
        if frames or anyio.current_time() > spoke + _KEEPALIVE_SECONDS:
            spoke = anyio.current_time()
            yield b"".join(frames) or b": waiting\n\n"
        await anyio.sleep(0 if more else _POLL_SECONDS)


def _frame(head: str, data: Any) -> bytes:
    return b"%s\ndata: %s\n\n" % (head.encode(), pydantic_core.to_json(data))
