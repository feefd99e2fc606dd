"""Under `/ui`, what the pages ask beyond the REST API. None of it is a public API."""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from secateur.report.verdict import judge
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.language import DECODER_RUNTIMES
from secateur.spec.metrics import metric_info
from secateur.spec.models import Card
from secateur.spec.pairing import check_pair
from secateur.spec.service import JobRequest, JobResult
from secateur.spec.tasks import TASKS
from secateur.spec.trials import TrialLog
from secateur.store import assets, children, jobs, lineage, searches, stored_requests
from secateur.store.errors import NotFoundError
from secateur_app.access import Caller, Identity, look_up, project_of
from secateur_app.bodies import read_json, reply
from secateur_app.problems import RefusedError
from secateur_app.web import architectures, checks, trials
from secateur_app.web.measures import measures

router = APIRouter(prefix="/ui", include_in_schema=False)

Ids = Annotated[list[str], Query(alias="id", max_length=200)]


@router.get("/access")
async def page_access(request: Request) -> Response:
    """Whether a call would be let in. A browser logs a 401 as an error, so this gives none."""
    try:
        project = await look_up(request.app.state.store, lambda db: project_of(db, request))
    except RefusedError as error:
        return reply({"project": None, "detail": str(error)})
    return reply({"project": project})


@router.get("/choices")
def page_choices() -> Response:
    """What the form offers beyond the schema: architectures, and what suits a language model."""
    names = [*architectures.PUBLISHED, *sorted(architectures.BUILT_IN)]
    decoders = {
        name: {"runtimes": DECODER_RUNTIMES, "metrics": task.metrics}
        for name, task in TASKS.items()
        if task.generates
    }
    return reply({"architectures": names, "decoders": decoders})


@router.get("/exhibits/{id}")
def page_exhibits(caller: Caller, id: str) -> Response:
    """The previews of a model, a dataset or a job."""
    with caller.store.read() as db:
        return reply(lineage.previews_of(db, caller.project, id))


@router.get("/lineage/{id}")
def page_lineage(caller: Caller, id: str) -> Response:
    with caller.store.read() as db:
        return reply(lineage.trace(db, assets.get(db, caller.project, _kind(id), id)))


@router.get("/existing")
def page_existing(caller: Caller, ids: Ids) -> Response:
    """Those of the ids whose records are there."""
    with caller.store.read() as db:
        return reply([row.id for row in _records(db, caller.project, ids)])


@router.get("/pairing")
def page_pairing(caller: Caller, model: str, dataset: str) -> Response:
    """Why a job on this model and this dataset would fail, or else what it would assume."""
    with caller.store.read() as db:
        card, summary = _inputs(db, caller.project, model, dataset)
    if card is None or summary is None:
        raise InvalidRequestError("both the model and the dataset must be ready; wait for that")
    try:
        notes = check_pair(card, summary)
        checks.check_normalisation(card, summary)
    except MismatchError as error:
        return reply({"mismatch": str(error), "notes": (), "metrics": None})
    metrics = checks.suitable_metrics(card, summary)
    return reply({"mismatch": None, "notes": notes, "metrics": metrics})


@router.post("/review")
async def page_review(request: Request, caller: Caller) -> Response:
    """Why this job would be refused or would fail at once, or else what to know of it."""
    body = await read_json(request)
    try:
        return reply({"refusal": None, "notes": await run_in_threadpool(_review, caller, body)})
    except (InvalidRequestError, NotFoundError) as error:
        return reply({"refusal": str(error), "notes": ()})


def _review(caller: Identity, body: dict[str, Any]) -> list[str]:
    job = JobRequest.parse(body)
    with caller.store.read() as db:
        card, summary = _inputs(db, caller.project, job.model, job.dataset)
        earlier = [jobs.get(db, caller.project, id).request for id in sorted(job.continued)]
    job.check_inputs(
        has_model=job.model is not None,
        has_dataset=job.dataset is not None,
        generates=card.task_info.generates if card else None,
    )
    notes = [n for r in earlier for n in checks.check_continuation(job, stored_requests.load(r))]
    if card:
        checks.check_goal(job, card, summary)
        notes += checks.notes_on_units(job, card, summary)
    return notes


@router.get("/verdicts")
def page_verdicts(caller: Caller, ids: Ids) -> Response:
    """By id, the verdict and the measures of each of these jobs that has a result."""
    with caller.store.read() as db:
        rows = _records(db, caller.project, [id for id in ids if id.startswith("job")])
    verdicts = {}
    for row in (row for row in rows if row.result):
        job, result = stored_requests.load(row.request), JobResult.model_validate(row.result)
        verdict = asdict(judge(result, changed=job.changes_model))
        relative = metric_info(result.after.metric).relative
        verdicts[row.id] = {**verdict, "measures": measures(result, job), "relative": relative}
    return reply(verdicts)


@router.get("/searches/{id}")
def page_searches(caller: Caller, id: str) -> Response:
    """The trials of each of the job's searches, so far."""
    with caller.store.read() as db:
        row = jobs.get(db, caller.project, id)
        stored = searches.logs(db, row.id)
    logs = {step: TrialLog.model_validate(log) for step, log in stored.items()}
    result = JobResult.model_validate(row.result) if row.result else None
    return reply([*trials.searches(stored_requests.load(row.request), logs, result)])


@router.get("/helpers/{id}")
def page_helpers(caller: Caller, id: str) -> Response:
    """How many child jobs of this job's search wait for a slot, run, and build a trial."""
    with caller.store.read() as db:
        rows = children.of(db, jobs.get(db, caller.project, id).id)
    running = [row for row in rows if row.status == "running"]
    return reply(
        {
            "queued": sum(row.status == "queued" for row in rows),
            "running": len(running),
            "building": sum(row.task is not None for row in running),
        }
    )


def _inputs(
    db: Connection, project: str, model: str | None, dataset: str | None
) -> tuple[Card | None, DatasetSummary | None]:
    """What workers have read of the two, so far."""
    card = model and assets.get(db, project, "model", model).details.get("card")
    summary = dataset and assets.get(db, project, "dataset", dataset).details.get("summary")
    return (
        Card.model_validate(card) if card else None,
        DatasetSummary.model_validate(summary) if summary else None,
    )


def _records(db: Connection, project: str, ids: list[str]) -> list[Row[Any]]:
    """Without those that have been deleted."""
    found = []
    for id in ids:
        with suppress(NotFoundError):
            is_job = id.startswith("job")
            row = jobs.get(db, project, id) if is_job else assets.get(db, project, _kind(id), id)
            found.append(row)
    return found


def _kind(id: str) -> assets.Kind:
    return "model" if id.startswith("model") else "dataset"
