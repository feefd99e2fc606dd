import os
from contextlib import ExitStack
from functools import cache

import pytest

from secateur.store.backends import Store
from secateur.store.settings import ServiceSettings
from tests.service.deployment import Deployment
from tests.service.hub import Hub
from tests.service.servers import MissingProgramError, Servers
from tests.service.web import Web
from tests.service.workload import Workload

SETUPS = ("embedded", pytest.param("distributed", marks=pytest.mark.slow))


@pytest.fixture(scope="session")
def servers():
    try:
        with Servers() as running:
            yield running
    except MissingProgramError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hub")) as running:
        yield running


@pytest.fixture(scope="session")
def web():
    with Web() as running:
        yield running


@pytest.fixture(scope="module", params=SETUPS)
def backing(request):
    """None for SQLite and a folder; else Redis, PostgreSQL and S3."""
    return request.getfixturevalue("servers") if request.param == "distributed" else None


@pytest.fixture(scope="session")
def _shared_service(tmp_path_factory, hub, web):
    """A worker takes seconds to start, so tests that do it no harm share one for each set-up."""
    with ExitStack() as stack:

        @cache
        def start(backing):
            folder = tmp_path_factory.mktemp("service")
            (folder / "data").mkdir()
            settings = {
                "data_roots": folder / "data",
                "hub_names": "acme/listed",
                "allowed_urls": web.allowed + (f",{backing.s3.url('shared')}" if backing else ""),
                "max_upload_size": "100MB",
            }
            deployment = Deployment(folder, backing, **settings)
            deployment.environment |= hub.environment
            stack.enter_context(deployment)
            deployment.start() if backing else deployment.start_api()
            return deployment, Workload(deployment)

        yield start


@pytest.fixture(scope="module")
def service(_shared_service, backing):
    return _shared_service(backing)[0]


@pytest.fixture(scope="module")
def work(_shared_service, backing):
    return _shared_service(backing)[1]


@pytest.fixture
def store(tmp_path, backing, monkeypatch):
    for name, value in (backing.environment() if backing else {}).items():
        monkeypatch.setenv(name, value)
    store = Store(ServiceSettings(home=tmp_path))
    yield store
    store.database.engine.dispose()
