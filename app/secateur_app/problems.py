"""Every error as an RFC 9457 problem."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from secateur.spec.base import describe
from secateur.spec.errors import InvalidRequestError, SecateurError
from secateur.spec.service import Problem
from secateur.store.logs import printable

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "30"},
    503: {"Retry-After": "5"},
}


class RefusedError(SecateurError):
    """An error at the HTTP level, with its own status and headers."""

    def __init__(self, status: int, code: str, detail: str, **headers: str) -> None:
        super().__init__(detail)
        self.status, self.code = status, code
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def problem(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    body = Problem(
        title=HTTPStatus(status).phrase, status=status, code=code, detail=printable(detail)[:4000]
    )
    headers = {**_HEADERS.get(status, {}), **(headers or {})}
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(SecateurError)
    async def ours(_: Request, error: SecateurError) -> Response:
        status, headers = getattr(error, "status", 422), getattr(error, "headers", None)
        return problem(status, error.code, str(error), headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        named: list[dict[str, Any]] = [{**e, "loc": e["loc"][1:2]} for e in error.errors()]
        return problem(422, InvalidRequestError.code, describe(named))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        detail = f"there is no route {request.method} {request.scope['path']}; /docs lists them"
        return problem(error.status_code, code, detail, error.headers)
