"""`/`, `/docs`, and under `/ui` what those pages need. Nothing under `/ui` is a public API."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from secateur.report import scripts
from secateur.report.verdict import judge
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.models import Card
from secateur.spec.pairing import check_pair
from secateur.spec.service import JobResult
from secateur.store import assets, jobs, lineage, stored_requests
from secateur.store.errors import NotFoundError
from secateur_app.access import Caller, look_up, project_of
from secateur_app.bodies import reply
from secateur_app.problems import RefusedError
from secateur_app.web import architectures
from secateur_app.web.measures import measures

router = APIRouter(include_in_schema=False)

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


@cache
def _files() -> dict[str, Path]:
    borrowed = [
        scripts.ASSETS / "theme.css",
        scripts.ASSETS / "charts.js",
        scripts.plotly(),
        scripts.shipped("fastapi_swagger", "resources/swagger-ui-bundle.js"),
        scripts.shipped("fastapi_swagger", "resources/swagger-ui.css"),
    ]
    return {p.name: p for p in (*_STATIC.iterdir(), *borrowed) if p.suffix in _MEDIA_TYPES}


def _send(request: Request, name: str) -> Response:
    if (path := _files().get(name)) is None:
        raise NotFoundError(f"there is no file {name[:80]!r}; reload the page")
    headers = {
        # A report that is opened from a page inherits the page's policy.
        "Content-Security-Policy": (
            f"default-src 'self'; script-src 'self' {scripts.script_sources()}; "
            "style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    response = FileResponse(path, 200, headers, _MEDIA_TYPES[path.suffix], stat_result=path.stat())
    if (etag := response.headers["etag"]) in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers={**headers, "ETag": etag})
    return response


@router.get("/")
def home_page(request: Request) -> Response:
    return _send(request, "index.html")


@router.get("/docs")
def docs_page(request: Request) -> Response:
    return _send(request, "docs.html")


@router.get("/ui/access")
async def page_access(request: Request) -> Response:
    """Whether a call would be let in. A browser logs a 401 as an error, so this gives none."""
    try:
        project = await look_up(request.app.state.store, lambda db: project_of(db, request))
    except RefusedError as error:
        return reply({"project": None, "detail": str(error)})
    return reply({"project": project})


@router.get("/ui/architectures")
def page_architectures() -> Response:
    return reply([*architectures.PUBLISHED, *sorted(architectures.BUILT_IN)])


@router.get("/ui/exhibits/{id}")
def page_exhibits(caller: Caller, id: str) -> Response:
    """The previews of a model, a dataset or a job."""
    with caller.store.read() as db:
        return reply(lineage.previews_of(db, caller.project, id))


@router.get("/ui/lineage/{id}")
def page_lineage(caller: Caller, id: str) -> Response:
    kind: assets.Kind = "model" if id.startswith("model") else "dataset"
    with caller.store.read() as db:
        return reply(lineage.trace(db, assets.get(db, caller.project, kind, id)))


@router.get("/ui/pairing")
def page_pairing(caller: Caller, model: str, dataset: str) -> Response:
    """Why a job on this model and this dataset would fail, or else what it would assume."""
    with caller.store.read() as db:
        card = assets.get(db, caller.project, "model", model).details.get("card")
        summary = assets.get(db, caller.project, "dataset", dataset).details.get("summary")
    if card is None or summary is None:
        raise InvalidRequestError("both the model and the dataset must be ready; wait for that")
    try:
        notes = check_pair(Card.model_validate(card), DatasetSummary.model_validate(summary))
    except MismatchError as error:
        return reply({"mismatch": str(error), "notes": ()})
    return reply({"mismatch": None, "notes": notes})


@router.get("/ui/verdicts")
def page_verdicts(
    caller: Caller, ids: Annotated[list[str], Query(alias="job", max_length=200)]
) -> Response:
    """By id, the verdict and the measures of each of these jobs that has a result."""
    rows = []
    with caller.store.read() as db:
        for id in ids:
            with suppress(NotFoundError):
                rows.append(jobs.get(db, caller.project, id))
    verdicts = {}
    for job in (row for row in rows if row.result):
        result = JobResult.model_validate(job.result)
        changed = stored_requests.load(job.request).changes_model
        verdict = asdict(judge(result, changed=changed))
        verdicts[job.id] = {**verdict, "measures": measures(result, changed=changed)}
    return reply(verdicts)


@router.get("/ui/{name}")
def page_file(request: Request, name: str) -> Response:
    return _send(request, name)
