"""`/v1/jobs`."""

from typing import Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from secateur.spec.service import (
    JobEvent,
    JobInfo,
    JobRequest,
    JobStatus,
    MetricPoint,
    ModelInfo,
    Named,
    Page,
)
from secateur.store import assets, jobs, journal, logs, urls, waits
from secateur_app import openapi, views
from secateur_app.access import Caller
from secateur_app.bodies import (
    LAST_NUMBER,
    IdempotencyKey,
    IdWindow,
    NamePart,
    NewName,
    NumberWindow,
    read_json,
    reply,
    reply_page,
)

router = APIRouter(prefix="/jobs", tags=["jobs"])


def _view(db: Connection, row: Row[Any]) -> views.View:
    return views.job(row, waits.of(db, [row]))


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
        if job.webhook:
            urls.check("webhook", job.webhook, caller.store.settings.allowed_urls, urls.WEB)
        with caller.store.write() as db:
            row = jobs.submit(db, caller.admission(idempotency_key), job)
        with caller.store.read() as db:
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
        waiting = waits.of(db, page[0])
    return reply_page(page, lambda row: views.job(row, waiting))


@router.post("/{id}/cancel", response_model=JobInfo)
def cancel_job(caller: Caller, id: str) -> Response:
    """Repeatable. A job that has already ended stays as it is."""
    return reply(caller.store.free(lambda db: _view(db, jobs.cancel(db, caller.project, id))))


@router.patch("/{id}", response_model=JobInfo, openapi_extra=openapi.json_body(Named))
def rename_job(caller: Caller, id: str, name: NewName) -> Response:
    """The models that it has made keep their names."""
    with caller.store.write() as db:
        return reply(_view(db, jobs.rename(db, caller.project, id, name)))


@router.delete("/{id}", status_code=204)
def delete_job(caller: Caller, id: str) -> None:
    """Delete a job that has ended, with its log and series. The models that it made stay."""
    caller.store.free(lambda db: jobs.delete(db, caller.project, id))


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
    request.app.state.streams.check_room()
    stream = request.app.state.streams.follow(request, id, max(after, last_event_id))
    return StreamingResponse(stream, headers=headers, media_type="text/event-stream")
