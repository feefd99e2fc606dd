"""A job's HTML report, its summary in Markdown, and its series as CSV."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from sqlalchemy import Connection, Row

from secateur.report.page import Report, policy, render
from secateur.report.summary import summarise, summarise_status
from secateur.report.verdict import Verdict
from secateur.spec.events import Point
from secateur.spec.jobs import Outcome
from secateur.spec.previews import Previews
from secateur.store import assets, jobs, journal, previews, stored_requests
from secateur.store.backends import Store
from secateur.store.database import moment
from secateur.store.errors import NotFoundError
from secateur.store.paging import PageWindow
from secateur_app.access import Caller

router = APIRouter(prefix="/jobs", tags=["jobs"])

_PAGE = 5000
_KINDS: tuple[assets.Kind, ...] = ("model", "dataset")
_STATUS_HEADLINES = {
    "queued": "This job has not started",
    "running": "This job is still running",
    "failed": "This job failed",
    "cancelled": "This job was cancelled",
}


@router.get("/{id}/report", response_class=HTMLResponse)
def get_report(caller: Caller, id: str) -> Response:
    """One self-contained HTML file. For a job with no result, it says what became of it."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
        shown = previews.get(db, caller.project, id)
        inputs, outputs = _cited(db, job, job.request), _cited(db, job, job.result or {})
    made = [row for row in outputs if row.lineage and row.lineage["job"] == job.id]
    report = Report(
        job=stored_requests.load(job.request),
        outcome=Outcome.model_validate(job.result) if job.result else _status_verdict(job),
        previews=Previews.model_validate(shown),
        points=_points(caller.store, job.id),
        files={name: blob["size"] for row in made for name, blob in row.files.items()},
        date=moment(job.finished_at or job.created_at),
        title=_title(job, inputs),
    )
    headers = {
        "Content-Disposition": f'inline; filename="{job.id}.html"',
        "Content-Security-Policy": policy(),
        "Cache-Control": "private, no-cache",
    }
    return HTMLResponse(render(report), headers=headers)


@router.get(
    "/{id}/summary.md", response_class=Response, responses={200: {"content": {"text/markdown": {}}}}
)
def get_summary(caller: Caller, id: str) -> Response:
    """For a pull request: the job's verdict, or else what became of it."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
        title = _title(job, _cited(db, job, job.request))
    if job.result:
        changed = stored_requests.load(job.request).changes_model
        summary = summarise(Outcome.model_validate(job.result), changed=changed, title=title)
    else:
        summary = summarise_status(_status_verdict(job), title)
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(summary, headers=headers, media_type="text/markdown")


@router.get(
    "/{id}/metrics.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
)
def get_metrics_csv(caller: Caller, id: str) -> Response:
    """Every series of every step: a row for each iteration, and a column for each name."""
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
    names = list(dict.fromkeys(n for point in _points(caller.store, job.id) for n in point.values))
    headers = {"Content-Disposition": f'attachment; filename="{job.id}.csv"'}
    lines = _lines(names, _points(caller.store, job.id))
    return StreamingResponse(lines, headers=headers, media_type="text/csv")


def _cited(db: Connection, job: Row[Any], record: dict[str, Any]) -> list[Row[Any]]:
    """The model and the dataset that `record` names, unless they have been deleted."""
    found = []
    for kind in _KINDS:
        with suppress(NotFoundError):
            found.append(assets.get(db, job.project, kind, record.get(kind) or ""))
    return found


def _title(job: Row[Any], inputs: list[Row[Any]]) -> str:
    return job.request["name"] or " on ".join(filter(None, map(_name, inputs)))


def _name(asset: Row[Any]) -> str | None:
    return asset.name or asset.options.get("architecture") or asset.options.get("source")


def _status_verdict(job: Row[Any]) -> Verdict:
    return Verdict(_STATUS_HEADLINES[job.status], (), (job.error["detail"],) if job.error else ())


def _points(store: Store, job_id: str) -> Iterator[Point]:
    """A page at a time, so that no connection is held while a slow client reads."""
    after, more = 0, True
    while more:
        with store.read() as db:
            rows, more = journal.read_points(db, job_id, PageWindow(_PAGE, after))
        for row in rows:
            yield Point(row.step, row.iteration, row.values)
            after = row.id


def _lines(names: list[str], points: Iterator[Point]) -> Iterator[str]:
    table = csv.writer(text := io.StringIO())
    table.writerow(["step", "iteration", *map(_escape_formula, names)])
    for point in points:
        table.writerow([point.step, point.iteration, *map(point.values.get, names)])
        if text.tell() > 2**16:
            yield text.getvalue()
            text.truncate(text.seek(0))
    yield text.getvalue()


def _escape_formula(name: str) -> str:
    """Escape a name that a spreadsheet would take for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
