"""What earlier releases stored still opens, and what was written for them still runs.

Each folder here is a release that make.py pinned. These tests use the public surface alone.
"""

import hashlib
import html
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import secateur
from secateur.client import Client
from tests.release import probes
from tests.service.deployment import Deployment

pytestmark = pytest.mark.slow

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/home.tar.xz"))
MODEL_FILES = sorted(
    path for release in RELEASES for path in (release / "models").iterdir() if path.suffix != ".pt"
)
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_kept(old, new, where=""):
    """Later releases may add fields to a record, and change nothing else."""
    if isinstance(old, dict):
        assert isinstance(new, dict) and not old.keys() - new.keys(), where
        for key, value in old.items():
            assert_kept(value, new[key], f"{where} {key}")
    elif isinstance(old, list):
        assert isinstance(new, list) and len(new) == len(old), where
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{where} {index}")
    else:
        assert new == old, where


def assert_same_outputs(release, name, module, input_size):
    with np.load(release / "outputs.npz") as pinned:
        expected = {key: pinned[key] for key in pinned if key.startswith(f"{name}: ")}
    found = {f"{name}: {key}": value for key, value in probes.outputs(module, input_size).items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def home(request, tmp_path_factory):
    """A release's home under today's service. `opened` is what it answered before any job ran."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param / "home.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    pinned = json.loads((folder / "pinned.json").read_text())
    with Deployment(folder) as service, Client(service.url, pinned["key"]) as client:
        service.http.headers["Authorization"] = f"Bearer {pinned['key']}"
        opened = probes.answers(service.start_api("--no-worker").http)
        service.start_worker()
        yield SimpleNamespace(
            release=request.param, service=service, client=client, opened=opened, **pinned
        )


def stored_model(home, id, folder):
    return secateur.load_model(home.client.download(id, "model.safetensors", folder / id))


def run(home, steps, model, dataset):
    job = home.client.submit(steps, model=home.models[model], dataset=home.datasets[dataset])
    return home.client.wait(job, timeout=300)


def test_every_record_event_and_metric_reads_as_it_did(home):
    statuses = {job["status"] for job in home.opened["/v1/jobs"]}
    assert statuses == {"succeeded", "failed", "cancelled", "queued"}
    assert_kept(home.answers, home.opened)


def test_only_the_key_opens_the_home(home):
    def status(key):
        headers = {"Authorization": f"Bearer {key}"}
        return home.service.http.get("/v1/jobs", headers=headers).status_code

    assert (status(home.key), status(home.key[:-1])) == (200, 401)


def test_every_file_has_its_checksum(home):
    for kind in ("models", "datasets"):
        for record in home.answers[f"/v1/{kind}"]:
            assert record["files"] or record["status"] == "invalid"
            for name, file in record["files"].items():
                content = home.service.http.get(f"/v1/{kind}/{record['id']}/files/{name}").content
                assert hashlib.sha256(content).hexdigest() == file["sha256"], (record["id"], name)


def test_every_job_has_its_report(home):
    for job in home.answers["/v1/jobs"]:
        response = home.service.http.get(f"/v1/jobs/{job['id']}/report").raise_for_status()
        page = html.unescape(response.text)
        assert job["name"] in page
        if job["error"]:
            assert job["error"]["detail"] in page
        elif job["result"] and job["result"]["dataset"]:
            assert job["result"]["steps"][0]["method"] in page
        elif job["result"]:
            after = job["result"]["after"]
            score = after["top1"] or after["miou"]
            assert f"{score:.1%}" in page, job["name"]


def test_stored_models_give_the_same_outputs(home, tmp_path):
    for name, id in home.models.items():
        model = stored_model(home, id, tmp_path)
        assert_same_outputs(home.release, f"stored/{name}", model, model.card.input_size)


def test_the_interrupted_job_goes_on_from_its_snapshot(home):
    path = f"/v1/jobs/{home.jobs['interrupted']}"
    result = home.client.wait(home.jobs["interrupted"], timeout=300)
    now, expected = probes.answers(home.service.http), home.ending
    assert 0 < now[path]["resumed_from"] == expected[path]["resumed_from"]
    assert now[path]["attempt"] == 2

    # The finished step's result includes its seconds, so it was not run again.
    finished, resumed = expected[path]["result"]["steps"]
    assert_kept(finished, now[path]["result"]["steps"][0])
    assert result.steps[1].iterations == resumed["iterations"] > now[path]["resumed_from"]

    before, points = home.answers[f"{path}/metrics"], now[f"{path}/metrics"]
    assert_kept(before, points[: len(before)])
    for point, old in zip(points, expected[f"{path}/metrics"], strict=True):
        assert point["iteration"] == old["iteration"]
        if "loss" in old["values"]:  # within what another CPU's rounding grows to
            assert point["values"]["loss"] == pytest.approx(old["values"]["loss"], rel=0.02)
    assert len(now[f"{path}/checkpoints"]) == len(expected[f"{path}/checkpoints"])
    assert result.after.top1 == pytest.approx(expected[path]["result"]["after"]["top1"], abs=0.025)


@pytest.mark.parametrize(
    ("model", "dataset", "score"),
    [("decomposed", "clothes", "top1"), ("trained-segmenter", "outlines", "miou")],
)
def test_a_stored_model_scores_as_it_did(home, model, dataset, score):
    old = home.answers[f"/v1/jobs/{home.jobs[model]}"]["result"]["after"]
    new = run(home, [{"type": "evaluate"}], model, dataset).after
    assert getattr(new, score) == pytest.approx(old[score], abs=1e-3)
    assert (new.macs, new.params) == (old["macs"], old["params"])


def test_a_stored_mask_holds_through_distillation_on_a_condensed_dataset(home, tmp_path):
    result = run(home, [{"type": "distill", "epochs": 2, "keep": "last"}], "masked", "condensed")
    assert home.client.model(result.model).lineage.ancestor == home.models["trained"]
    old, new = (
        stored_model(home, id, tmp_path).state_dict()["features.4.weight"]
        for id in (home.models["masked"], result.model)
    )
    assert (old == 0).any() and torch.equal(new == 0, old == 0)
    assert not torch.equal(new, old)


def test_the_old_program_runs(home, tmp_path):
    environment = home.service.environment | {
        "SECATEUR_URL": home.service.url,
        "SECATEUR_API_KEY": home.key,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [sys.executable, home.release / "program.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr


@pytest.mark.parametrize(
    "path", MODEL_FILES, ids=lambda path: f"{path.parents[1].name}/{path.name}"
)
def test_a_model_file_gives_the_same_outputs_and_again_once_saved_anew(path, tmp_path):
    model = secateur.load_model(path)
    again = secateur.load_model(model.save(tmp_path / "model.safetensors"))
    for each in (model, again):
        assert_same_outputs(path.parents[1], path.name, each, each.card.input_size)


@each_release
def test_a_pruned_model_still_knows_its_first_shapes(release, tmp_path):
    model = secateur.load_model(release / "models" / "pruned.safetensors")
    found = torch.load(model.save(tmp_path / "masked.pt"))
    expected = torch.load(release / "models" / "pruned.masked.pt")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@each_release
def test_a_graph_with_the_batch_in_its_sizes_is_pruned_further_and_exported(release, tmp_path):
    model = secateur.load_model(release / "models" / "pruned-vit.safetensors")
    result = secateur.run([{"type": "prune", "budget": {"macs": 0.9}}], model=model)
    assert result.after.macs <= 0.9 * result.before.macs
    exported = torch.export.load(result.model.save(tmp_path / "model.pt2")).module()
    torch.testing.assert_close(exported(x := model.example(5)), result.model(x))
