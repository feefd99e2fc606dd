"""The small distribution, alone with its dependencies, against a real service."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def work(_shared_service):
    return _shared_service(None)[1]


def lend(requirements, site):
    """Link in what pip would install, and give its bytes."""
    size, waiting, seen = 0, list(map(Requirement, requirements)), set()
    while waiting:
        wanted = waiting.pop()
        if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        seen.add(wanted.name)
        found = distribution(wanted.name)
        waiting += map(Requirement, found.requires or ())
        size += sum(file.size or 0 for file in found.files)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
    return size


def test_a_device_without_torch_profiles_orders_a_model_and_times_it(work, tmp_path):
    venv.create(prefix := tmp_path / "environment", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index"]
    build = ["wheel", ROOT / "client", "--no-build-isolation", "-w", tmp_path]
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    subprocess.run([*pip, *build, *offline], check=True)
    install = ["--python", prefix / "bin/python", "install", "--no-compile", *offline]
    subprocess.run([*pip, *install, *tmp_path.glob("*.whl")], check=True, env=environment)
    own = sum(path.stat().st_size for path in site.rglob("*"))
    assert own + lend(PROJECT["dependencies"], site) < 100e6
    assert PROJECT["version"] == distribution("secateur").version
    environment |= {"SECATEUR_URL": work.client.url, "SECATEUR_TIMING_SECONDS": "0.02"}

    def secateur(*arguments, status=0):
        command = [prefix / "bin/secateur", *arguments]
        run = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
        assert run.returncode == status, run.stderr
        return run.stderr if status else run.stdout

    assert "pip install onnxruntime" in secateur("measure", "a.onnx", status=2)
    assert "in place of secateur-client" in secateur("serve", status=2)
    lend(PROJECT["optional-dependencies"]["measure"], site)
    assert not (site / "torch").exists()

    profile = work.submit([{"type": "profile", "export": True, "samples": 8, "align": 1}])
    goal = ["--budget", "macs=0.5", "--out", "readings.json", "--json"]
    answer = json.loads(secateur("measure", profile, *goal))
    step = json.loads((tmp_path / "readings.json").read_text())
    job = work.client.job(answer["job"])
    assert len(step["readings"]) == 8 and job.result.steps[0].fits[0].source == "supplied"
    assert [r["latency_ms"] for r in step["readings"]] == [
        prediction.cost for prediction in job.result.steps[0].fits[0].predictions
    ]
    assert list(answer["latency_ms"]) == ["input", "result"] and all(answer["latency_ms"].values())

    secateur("download", job.result.model, "model.onnx", "--out", "files")
    assert secateur("measure", "files").startswith("model\t")
    assert "does not run in ONNX Runtime" in secateur("measure", "readings.json", status=2)
