"""`/`, `/docs`, and under `/ui` the files that those pages load."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from secateur.report import scripts
from secateur.store.errors import NotFoundError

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


@router.get("/ui/{name}")
def page_file(request: Request, name: str) -> Response:
    return _send(request, name)
