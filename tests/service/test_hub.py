"""A key reaches only those of the operator's private models that the operator lists."""

import json
import zipfile

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from secateur.client import FailedError
from secateur_workers.hub import access, confine
from tests.service.servers import until
from tests.service.workload import NET

SMALL = {"input_size": [3, 16, 16]}


@pytest.fixture(scope="module")
def work(_shared_service):
    return _shared_service(None)[1]


def test_a_private_model_is_refused_even_where_the_operator_has_it_cached(work, hub):
    hub.put_in_cache("acme/secret")
    with pytest.raises(FailedError, match=r"private.*SECATEUR_HUB_NAMES"):
        work.client.ready(work.client.add_model(architecture="hf:acme/secret"))
    assert "acme/secret" not in hub.authorised


@pytest.mark.parametrize("name", ["public/cracks", "acme/listed"])
def test_public_and_listed_models_are_read_and_leave_no_download_behind(work, hub, name):
    model = work.client.ready(work.client.add_model(architecture=f"hf:{name}", **SMALL))
    assert model.card.classes == ("sound", "cracked")
    assert (name in hub.authorised) == (name == "acme/listed")
    folder = f"models--{name.replace('/', '--')}"
    assert not (hub.cache / folder).exists()
    until(lambda: not any(work.deployment.folder.rglob(folder)))


def test_a_hub_models_result_comes_as_a_folder_for_transformers(work):
    model = work.client.add_model(architecture="hf:public/cracks", **SMALL)
    result = work.run([{"type": "mask", "pattern": "2:4"}], model=model, dataset=None)
    with zipfile.ZipFile(work.download(result.model, "pretrained.zip")) as archive:
        assert json.loads(archive.read("config.json"))["id2label"]["1"] == "cracked"


def test_a_checkpoint_that_waits_for_the_hub_holds_up_no_upload(work, tmp_path):
    client = work.client
    save_file({"weight": np.ones(4, np.float32)}, checkpoint := tmp_path / "last.safetensors")
    waiting = client.add_model(checkpoint, architecture="hf:public/silent")
    until(lambda: waiting.id in work.deployment.job_processes())
    client.ready(client.add_model(**NET), timeout=120)
    assert client.model(waiting).status == "checking"
    client.delete(waiting)


@pytest.mark.parametrize(
    ("architecture", "project", "expected"),
    [
        ("hf:ACME/Open-1@v2", "any", "token"),
        ("hf:acme/secret", "any", "anonymous"),
        ("hf:acme/secret@acme/open-1", "any", "anonymous"),
        ("hf:acme/secret", "vision", "token"),
        ("timm:resnet18.a1_in1k", "any", "cache"),
        ("acme/open-1", "any", "anonymous"),
        (None, "vision", "anonymous"),
    ],
)
def test_who_gets_the_token(architecture, project, expected):
    assert access(architecture, project, ["acme/open-*", "vision:*"]) == expected


@pytest.mark.parametrize("allowed", ["anonymous", "cache", "token"])
def test_offline_the_operators_cache_is_read_only_where_allowed(monkeypatch, tmp_path, allowed):
    monkeypatch.setenv("HF_XET_CACHE", "")
    own = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": "own", "HF_HUB_DISABLE_IMPLICIT_TOKEN": False}
    for name, value in own.items():
        monkeypatch.setattr(constants, name, value)
    confine(allowed, tmp_path)
    assert (constants.HF_HUB_CACHE == "own") == (allowed != "anonymous")
