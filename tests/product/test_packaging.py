"""Installs outside the checkout. They borrow their dependencies, since torch alone is gigabytes."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.product.kit import ROOT
from tests.service.deployment import Deployment

PACKAGES = ("src/secateur", "app/secateur_app", "workers/secateur_workers")

# Reads the migrations, the pages, a report's templates and scripts, and the demo's sample.
TOUR = """
import sys
from pathlib import Path
import httpx
import secateur, secateur_app, secateur_workers
from secateur.client import Client
from secateur_app.demo import tour

for package in (secateur, secateur_app, secateur_workers):
    assert Path(package.__file__).is_relative_to(sys.prefix), package
with Client(url := sys.argv[1]) as client:
    job = client.submit([{"type": "train"}], model=client.add_model(**tour.MODEL),
                        dataset=client.add_dataset(tour.SAMPLE))
    assert "has not started" in client.report(job).read_text("utf-8")
for path in ("", "docs", "ui/router.js", "ui/charts.js", "ui/plotly.min.js", "ui/swagger-ui.css"):
    httpx.get(f"{url}/{path}", trust_env=False).raise_for_status()
"""


def call(*command, **options):
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, less those that git ignores."""
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *command)
    return folder


def install(requirement, prefix):
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # A folder that a .pth file adds has its own .pth files ignored, and so the editable install.
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    pip(
        "--python",
        prefix / "bin/python",
        "install",
        "--ignore-installed",
        "--no-compile",
        requirement,
    )
    return site


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_is_complete_and_serves(source, tmp_path, monkeypatch, route):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    requirement = f"git+{source.as_uri()}"
    if route == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("secateur-*-py3-none-any.whl")
    site = install(requirement, prefix := tmp_path / "environment")

    for package in map(Path, PACKAGES):
        files = [p for p in (source / package).rglob("*") if p.is_file() and p.suffix != ".pyc"]
        assert all((site / path.relative_to(source / package.parent)).is_file() for path in files)
        assert (site / package.name / "py.typed").is_file()
    assert len([path for path in site.iterdir() if not path.name.startswith("secateur")]) == 1

    monkeypatch.setattr("tests.service.deployment.SECATEUR", prefix / "bin/secateur")
    with Deployment(tmp_path / "service") as deployment:
        url = deployment.start_api("--no-worker").url
        call(prefix / "bin/python", "-c", TOUR, url, cwd=tmp_path, env=deployment.environment)
