"""The routes for an operator's probes. They need no key, and name nothing of any project."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from secateur.store.blobs import FULL
from secateur.store.errors import StorageFullError, UnavailableError
from secateur_app.bodies import reply
from secateur_app.problems import RefusedError

router = APIRouter(tags=["health"])


@router.get("/healthz", response_model=dict[str, str])
async def healthz() -> Response:
    """Whether this process answers."""
    return reply({"status": "ok"})


@router.get("/readyz", response_model=dict[str, str])
async def readyz(request: Request) -> Response:
    """Whether the database, the file store and the broker answer, and have room."""
    store = request.app.state.store
    parts = {"database": store.database, "storage": store.blobs, "broker": store.broker}
    checks = [run_in_threadpool(part.check) for part in parts.values()]
    outcomes = await asyncio.gather(*checks, return_exceptions=True)
    if await run_in_threadpool(store.is_full):
        raise RefusedError(503, StorageFullError.code, FULL)
    if down := [name for name, error in zip(parts, outcomes, strict=True) if error]:
        raise UnavailableError(f"not answering: {', '.join(down)}")
    return reply({"status": "ok", **dict.fromkeys(parts, "ok")})


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(
        generate_latest(request.app.state.meters.registry), media_type=CONTENT_TYPE_LATEST
    )
