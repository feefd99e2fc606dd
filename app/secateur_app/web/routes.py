"""`/`, `/docs`, and under `/ui` what those pages need. Nothing under `/ui` is a public API."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from secateur.report import scripts
from secateur.report.verdict import judge
from secateur.spec.service import JobRequest, JobResult
from secateur.store import jobs, previews
from secateur.store.errors import NotFoundError
from secateur_app.access import Caller, look_up, project_of
from secateur_app.bodies import reply
from secateur_app.problems import RefusedError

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


@router.get("/ui/exhibits/{id}")
def page_exhibits(caller: Caller, id: str) -> Response:
    """The previews of an upload or a job."""
    with caller.store.read() as db:
        return reply(previews.get(db, caller.project, id))


@router.get("/ui/verdicts/{id}")
def page_verdict(caller: Caller, id: str) -> Response:
    with caller.store.read() as db:
        job = jobs.get(db, caller.project, id)
    if job.result is None:
        raise NotFoundError(f"{job.id} has no result")
    changed = JobRequest.parse(job.request).changes_model
    return reply(judge(JobResult.model_validate(job.result), changed=changed))


@router.get("/ui/{name}")
def page_file(request: Request, name: str) -> Response:
    return _send(request, name)
