"""Installs outside the checkout are complete."""

from pathlib import Path

import pytest

from tests.product.installs import PACKAGES, call, install
from tests.service.deployment import Deployment

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_is_complete_and_serves(source, installed, tmp_path, monkeypatch, route):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    prefix = installed if route == "wheel" else install(f"git+{source.as_uri()}", tmp_path / "git")
    (site,) = prefix.glob("lib/*/site-packages")

    for package in map(Path, PACKAGES):
        files = [p for p in (source / package).rglob("*") if p.is_file() and p.suffix != ".pyc"]
        assert all((site / path.relative_to(source / package.parent)).is_file() for path in files)
        assert (site / package.name / "py.typed").is_file()
    assert len([path for path in site.iterdir() if not path.name.startswith("secateur")]) == 1

    monkeypatch.setattr("tests.service.deployment.SECATEUR", prefix / "bin/secateur")
    with Deployment(tmp_path / "service") as deployment:
        url = deployment.start_api("--no-worker").url
        call(prefix / "bin/python", "-c", TOUR, url, cwd=tmp_path, env=deployment.environment)
