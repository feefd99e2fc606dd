"""An embedder's prompts and judged queries, from the command line through a service."""

import json
import zipfile

import pytest

from tests.text import cases

PROMPTS = {"query": "the plot : ", "document": "a film : "}


@pytest.mark.slow
def test_a_service_scores_an_int8_embedder_by_its_rankings(secateur, service, tmp_path):
    model = cases.save_model("embedding", tmp_path / "model")
    inputs = "--model", model, "--dataset", cases.save_data("embedding", tmp_path)
    settings = "--set", "steps=[{type: quantize}]", "--set", f"model.prompts={json.dumps(PROMPTS)}"
    ran = secateur("run", *inputs, *settings, "--metric", "mrr", "--json", "--server", service.url)
    assert ran.status == 0, ran.err
    after = (answer := json.loads(ran.out))["result"]["after"]
    assert (after["metric"], after["file"]) == ("mrr", "model.int8.onnx")
    with zipfile.ZipFile(tmp_path / answer["folder"] / "pretrained.zip") as archive:
        assert json.loads(archive.read("config_sentence_transformers.json"))["prompts"] == PROMPTS
