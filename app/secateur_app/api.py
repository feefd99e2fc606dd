"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI

from secateur.store.backends import Store
from secateur_app import openapi
from secateur_app.polls import Polls
from secateur_app.problems import handle_errors
from secateur_app.routes import assets, health, jobs, reports, workers
from secateur_app.streams import Streams
from secateur_app.sweeper import Sweeper
from secateur_app.telemetry import Meters, Observer
from secateur_app.web import files as page_files
from secateur_app.web import routes as pages


def create_app(store: Store, *, exposed: bool = False) -> FastAPI:
    """`exposed` says that other machines can connect, so that every call needs a key."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with Sweeper(store).running():
            yield

    app = FastAPI(
        title="Secateur",
        summary="Send a PyTorch model, some data and a budget. Get back a smaller, faster model.",
        version=version("secateur"),
        lifespan=lifespan,
        docs_url=None,  # ours fetches nothing from outside
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store, app.state.exposed, app.state.meters = store, exposed, Meters(store)
    app.state.polls, app.state.closing = Polls(store), lambda: False
    app.state.streams = Streams(store, lambda: app.state.closing())
    for router in (jobs.router, reports.router, assets.models, assets.datasets, workers.router):
        app.include_router(router, prefix="/v1")
    for router in (health.router, pages.router, page_files.router):
        app.include_router(router)
    handle_errors(app)
    app.add_middleware(Observer, meters=app.state.meters)
    app.openapi = cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    return app
