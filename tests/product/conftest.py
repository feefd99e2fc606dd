import os
import shutil
import sys
from dataclasses import dataclass

import pytest

from secateur_app.cli import main
from tests.product import installs
from tests.product.kit import make_project
from tests.service.deployment import Deployment


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A tiny trained `net.pt2` and its `images`, whose classes have awkward names."""
    return make_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("service"), timing_seconds=0.05) as deployment:
        yield deployment.start_api()


@pytest.fixture(scope="session")
def uploads(service, project):
    model = service.client.add_model(project / "net.pt2")
    return {"model": model.id, "dataset": service.client.add_dataset(project / "images").id}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return installs.commit_sources(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def installed(source, tmp_path_factory):
    """The prefix of an environment that has the built wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    installs.pip("wheel", source, "--wheel-dir", folder)
    (wheel,) = folder.glob("secateur-*-py3-none-any.whl")
    return installs.install(wheel, folder / "environment")


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def secateur(monkeypatch, capsys, tmp_path):
    """The command, run in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SECATEUR_API_KEY", raising=False)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["secateur", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Debian's chromium")
    quiet = ["background-networking", "component-update", "sync", "quic"]
    flags = [*(f"--disable-{name}" for name in quiet), "--no-first-run"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=flags, chromium_sandbox=os.geteuid() != 0
        )
