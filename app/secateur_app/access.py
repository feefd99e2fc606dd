"""Authentication: by a project's API key, or as a local user while no key exists."""

import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, Request
from sqlalchemy import Connection
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from secateur.store import keys
from secateur.store.backends import Store
from secateur.store.jobs import Admission
from secateur_app.problems import RefusedError

T = TypeVar("T")


@dataclass(frozen=True)
class Identity:
    store: Store
    project: str

    def admission(self, idempotency_key: str | None = None) -> Admission:
        return Admission(self.project, self.store.settings.max_queued_jobs, idempotency_key)


async def look_up(store: Store, query: Callable[[Connection], T]) -> T:
    """Run a query of a few rows from the event loop."""

    def run() -> T:
        with store.read() as db:
            return query(db)

    # SQLite's readers never wait, and are done sooner than a thread could be woken.
    return run() if store.database.is_sqlite else await run_in_threadpool(run)


def project_of(db: Connection, request: Request) -> str:
    headers = request.headers
    if authorization := headers.get("authorization"):
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (key := keys.find(db, secret.strip())):
            detail = "this API key is unknown or revoked, or has expired; use another"
            raise RefusedError(401, "unauthorized", detail)
        if key.read_only and request.method not in ("GET", "HEAD"):
            raise RefusedError(403, "read_only", "this API key may only read; use another")
        return key.project
    if request.app.state.exposed or keys.required(db):
        raise RefusedError(401, "unauthorized", "send an API key as `Authorization: Bearer KEY`")
    _require_local(headers)
    return keys.DEFAULT_PROJECT


async def _identify(request: Request) -> Identity:
    store = request.app.state.store
    return Identity(store, await look_up(store, lambda db: project_of(db, request)))


Caller = Annotated[Identity, Depends(_identify)]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _require_local(headers: Headers) -> None:
    """Refuse DNS rebinding and cross-site requests, by checking Host and Origin."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        detail = "without API keys, the service answers only to localhost; see `secateur keys`"
        raise RefusedError(403, "forbidden_host", detail)
    if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
        detail = "without API keys, the service does not answer other sites' pages"
        raise RefusedError(403, "forbidden_origin", detail)
