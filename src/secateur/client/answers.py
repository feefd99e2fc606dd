"""Reading the server's answers, and asking again while it is down or busy."""

import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from secateur.client.errors import ServiceError
from secateur.spec.service import Problem

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

_TRANSIENT = (429, 502, 503, 504)


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    try:
        problem = Problem.model_validate_json(response.read())
        code, detail = problem.code, problem.detail
    except ValidationError:  # from a proxy, or from some other server
        code, detail = "bad_answer", f"{response.url} answered {status} {response.reason_phrase}"
    raise ServiceError(code, detail, status, int(wait) if wait.isdecimal() else 0)


def parsed(record: type[R], response: httpx.Response) -> R:
    try:
        return record.model_validate_json(checked(response).content)
    except ValidationError:
        detail = f"{response.url} did not answer as this release of Secateur does; check the URL"
        raise ServiceError("bad_answer", detail, response.status_code) from None


def retry(call: Callable[[], T], url: str, patience: float, progress: Callable[[], int] = int) -> T:
    """Retry `call` with backoff for `patience` seconds, counted anew when `progress` grows."""
    deadline, reached, pause = None, progress(), 0.1
    while True:
        try:
            return call()
        except httpx.TransportError as error:
            detail = f"no answer from {url} ({error}); is `secateur serve` running there?"
            failure = ServiceError("unreachable", detail)
        except ServiceError as error:
            if error.status not in _TRANSIENT:
                raise
            failure = error
        if deadline is None or progress() > reached:
            deadline, reached = time.monotonic() + patience, progress()
        if (left := deadline - time.monotonic()) <= 0:
            raise failure
        time.sleep(min(max(pause, failure.retry_after), left))
        pause = min(2 * pause, 5)
