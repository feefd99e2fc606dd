"""Reading request bodies within their limits, paging parameters, and JSON responses."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import anyio
import pydantic_core
from fastapi import Depends, Header, Query, Request, Response
from sqlalchemy import Row
from starlette.requests import ClientDisconnect

from secateur.spec.errors import InvalidRequestError
from secateur.spec.service import Named
from secateur.store.errors import TooLargeError
from secateur.store.paging import PageWindow, Rows
from secateur_app.problems import RefusedError

MAX_DEPTH = 32
IDLE_SECONDS = 300
LAST_NUMBER = 2**31 - 1

IdempotencyKey = Annotated[
    str | None,
    Header(
        pattern=r"^[ -~]{1,255}$",
        description="Repeating a request with the same key gives the first one's answer.",
    ),
]
NamePart = Annotated[
    str | None,
    Query(
        max_length=255,
        pattern=r"^[^\x00]*$",
        description="Only those whose name holds this text, in any case.",
    ),
]


async def _by_id(
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    after: Annotated[str | None, Query(pattern=r"^[a-z]+_[0-9a-f]{26}$")] = None,
) -> PageWindow:
    return PageWindow(limit, after)


async def _by_number(
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: Annotated[int, Query(ge=0, le=LAST_NUMBER)] = 0,
) -> PageWindow:
    return PageWindow(limit, after)


IdWindow = Annotated[PageWindow, Depends(_by_id)]
NumberWindow = Annotated[PageWindow, Depends(_by_number)]


async def chunks(request: Request, limit: int, setting: str) -> AsyncIterator[bytes]:
    """The body as it arrives, refused as soon as it is known to pass `limit`."""
    too_large = TooLargeError(
        f"the request is larger than the limit of {limit:,} bytes, which {setting} sets"
    )
    if declared_size(request) > limit:
        raise too_large
    stream, size = request.stream(), 0
    while True:
        try:
            with anyio.fail_after(IDLE_SECONDS):
                chunk = await anext(stream, None)
        except (ClientDisconnect, TimeoutError):
            raise RefusedError(400, "broken_body", "the request broke off; send it again") from None
        if chunk is None:
            return
        if (size := size + len(chunk)) > limit:
            raise too_large
        yield chunk


def declared_size(request: Request) -> int:
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


async def read_json(request: Request) -> dict[str, Any]:
    """The body as JSON, whatever its Content-Type says: `curl -d` says it is a form."""
    limit = request.app.state.store.settings.max_json_size
    body = b"".join([chunk async for chunk in chunks(request, limit, "SECATEUR_MAX_JSON_SIZE")])
    return parse_json(body, "the body")


async def _new_name(request: Request) -> str | None:
    named = Named.parse(await read_json(request))
    if "name" not in named.model_fields_set:
        raise InvalidRequestError("name: give the new one, or null for none")
    return named.name


NewName = Annotated[str | None, Depends(_new_name)]


def parse_json(text: bytes, what: str) -> dict[str, Any]:
    try:
        # NaN is let through, so that validation can name the field that holds it.
        value = pydantic_core.from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True)
    except ValueError as error:
        if "recursion" not in str(error):
            raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None
        raise _too_deep(what) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, in braces")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (part.values() if isinstance(part, dict) else part for part in level)
        level = [member for part in members for member in part if isinstance(member, dict | list)]
    if level:
        raise _too_deep(what)
    return value


def _too_deep(what: str) -> InvalidRequestError:
    return InvalidRequestError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels")


def reply(content: Any, status: int = 200, location: str | None = None) -> Response:
    """A JSON response. It skips validation, which would only slow every poll."""
    headers = {"Location": location} if location else None
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


def reply_page(page: Rows, view: Callable[[Row[Any]], dict[str, Any]]) -> Response:
    rows, has_more = page
    return reply({"data": [view(row) for row in rows], "has_more": has_more})
