"""What a new user runs, from the built wheel, with all cores and every setting at its default.

The other tests pin variables to be quick and to repeat exactly. None of those gets in here.
"""

import json
import os
import re
import socket
import subprocess
import zipfile
from collections import Counter
from contextlib import suppress

import onnxruntime
import psutil
import pytest

from secateur.client import Client
from secateur_app.demo import tour
from tests.product.installs import call
from tests.product.kit import ROOT, blocks
from tests.service.servers import until

pytestmark = pytest.mark.slow

SECONDS = 900
DEFAULT_URL = "http://127.0.0.1:8000"


@pytest.fixture
def shell(installed, tmp_path):
    """The arguments of `subprocess` for a fresh login."""
    (home := tmp_path / "user").mkdir()
    path = os.pathsep.join([str(installed / "bin"), os.environ["PATH"]])
    yield {"cwd": tmp_path, "env": {"PATH": path, "HOME": str(home), "LANG": "C.UTF-8"}}
    for process in psutil.process_iter():  # what a test that timed out has left
        with suppress(psutil.Error):
            if process.environ().get("HOME") == str(home):
                process.kill()


@pytest.fixture
def real_files(shared, tmp_path):
    """The real ResNet-56, and 20 images of each class and split of CIFAR-10."""
    (tmp_path / "resnet56.th").symlink_to(shared / "checkpoints/resnet56-4bfd9763.th")
    taken = Counter()
    with (
        zipfile.ZipFile(shared / "data/cifar10.zip") as whole,
        zipfile.ZipFile(tmp_path / "cifar10.zip", "w") as part,
    ):
        for name in whole.namelist():
            taken[folder := name.rpartition("/")[0]] += 1
            if taken[folder] <= 20:
                part.writestr(name, whole.read(name))


def test_the_demo(shell):
    table = call("secateur", "demo", timeout=SECONDS, **shell)

    def row(label):
        cells = re.search(rf"{label} +([\d.,]+)\D+([\d.,]+)", table).groups()
        return [float(cell.replace(",", "")) for cell in cells]

    assert row("MACs")[1] <= row("MACs")[0] / 4
    assert min(row("Top-1")) > 83
    assert row("Latency")[1] < row("Latency")[0]
    assert tour.SAMPLE.stat().st_size <= 3_000_000


def test_the_manuals_curl_commands(shell, real_files, tmp_path):
    port = ["--port", "0"]
    with suppress(OSError), socket.create_server(("127.0.0.1", 8000)):
        port = []  # the default one is free
    with (log := tmp_path / "service.log").open("w") as output:
        service = subprocess.Popen(["secateur", "serve", *port], stderr=output, **shell)
    url = until(lambda: re.search(r'"url":"(.*?)"', log.read_text()))[1]
    assert port or url == DEFAULT_URL

    commands = blocks(ROOT / "docs/api.md", "sh")
    call("bash", "-ec", "".join(commands).replace(DEFAULT_URL, url), timeout=SECONDS, **shell)
    with Client(url, api_key="") as client:
        (job,) = client.jobs()
    service.terminate()
    assert service.wait() == 0

    assert (job.status, job.attempt) == ("succeeded", 1)
    before, after = job.result.before, job.result.after
    assert after.macs <= before.macs / 2 and min(before.top1, after.top1) > 0.8
    assert job.result.speed.latency.after > 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_outputs()[0].shape == ["batch", 10]
    assert "cifar10.zip" in (tmp_path / "report.html").read_text("utf-8")
    assert (tmp_path / "user/.local/share/secateur/secateur.db").is_file()
    # Jobs that had to start fresh interpreters, or hung, would be warned of.
    assert {json.loads(line)["level"] for line in log.read_text().splitlines()} == {"info"}


def test_the_library_times_its_result_and_keeps_its_profile(shell, project, tmp_path):
    script = f"""
import os, secateur
steps = [{{"type": "profile", "samples": 8, "align": 1}}, {{"type": "distill", "epochs": 1}}]
steps.insert(1, {{"type": "prune", "budget": {{"macs": 0.5}}}})
model = secateur.load_model({str(project / "net.pt2")!r})
dataset = secateur.load_dataset({str(project / "images")!r})
result = secateur.run(steps, model=model, dataset=dataset)
assert result.speed.speedup > 0 and result.after.top1 > 0.5
assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    call("python", "-c", script, timeout=SECONDS, **shell)
    assert any((tmp_path / "user/.cache/secateur/profiles").iterdir())


def test_the_doctor_runs_every_installed_runtime_and_a_job(shell):
    report = json.loads(call("secateur", "doctor", "--json", timeout=SECONDS, **shell))
    assert {"onnxruntime", "torch"} <= report["versions"].keys()
    assert report["versions"].keys() == report["hardware"]["runtimes"].keys(), report["problems"]
    assert report["job"] == "succeeded"
