"""A job from each kind of model file, from the upload to the download, in Chromium."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from playwright.sync_api import expect

import secateur
from tests.detection import scenes
from tests.detection.nets import SIDE, yolov8
from tests.onnx.exports import export
from tests.product.browsing import press, saved, visiting
from tests.product.kit import PRUNE
from tests.prune.kit import Kit
from tests.text import kit as text

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url) as page:
        yield page


def upload(page, kind, path):
    card = page.locator(f"#{kind}")
    card.get_by_label("Choose a folder" if path.is_dir() else "Choose a file").set_input_files(path)
    press(card, "Upload")
    expect(card.locator(".badge")).to_have_text("ready")
    return card


def test_an_onnx_file_is_quantised(page, project, uploads, tmp_path):
    secateur.load_model(project / "net.pt2").save(tmp_path / "net.onnx")
    page.goto(f"/#/?dataset={uploads['dataset']}")
    expect(upload(page, "model", tmp_path / "net.onnx")).to_contain_text("3 layers")
    page.get_by_label("Precision").select_option("fp16")
    page.get_by_label("Score by").select_option("f1")
    press(page, "Start")
    expect(page.locator(".verdict .figures")).to_contain_text("F1")
    session = onnxruntime.InferenceSession(saved(page, "Download model.fp16.onnx"))
    assert session.run(None, {"input": np.zeros((2, 3, 12, 12), np.float32)})[0].shape == (2, 4)


def test_a_text_model_is_pruned_on_a_table_and_refuses_images(page, uploads, tmp_path):
    folder = text.save(text.encoder(num_hidden_layers=1), tmp_path / "bert")
    with (tmp_path / "reviews.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("text", "label"), *text.reviews(40, seed=0)])
    page.goto(f"/#/?dataset={uploads['dataset']}")
    expect(upload(page, "model", folder)).to_contain_text("text, up to")
    expect(page.locator("#pairing")).to_contain_text("The model reads text")

    press(page, "Change the dataset")
    upload(page, "dataset", tmp_path / "reviews.csv")
    page.get_by_role("radio", name="My own steps").check()
    steps = [{"type": "train", "epochs": 1}, {**PRUNE, "budget": {"macs": 0.7}}]
    page.get_by_label("Steps, as JSON").fill(json.dumps(steps))
    press(page, "Start")
    expect(page.locator(".verdict .figures")).to_contain_text("accuracy")
    assert "superb" in json.loads(saved(page, "Download tokenizer.json"))["model"]["vocab"]
    session = onnxruntime.InferenceSession(saved(page, "Download model.onnx"))
    assert "input_ids" in [each.name for each in session.get_inputs()]


def test_a_detector_is_pruned_and_keeps_its_layout(page, tmp_path):
    x = torch.rand(1, 3, SIDE, SIDE)
    source = export(yolov8(Kit(narrow=False)), x, tmp_path / "yolo.onnx")
    page.goto("/")
    expect(upload(page, "model", source)).to_contain_text("detection")
    expect(upload(page, "dataset", scenes.coco(tmp_path / "pets"))).to_contain_text("for detection")
    page.get_by_role("radio", name="My own steps").check()
    page.get_by_label("Steps, as JSON").fill(json.dumps([{**PRUNE, "budget": {"macs": 0.7}}]))
    press(page, "Start")
    expect(page.locator(".verdict .figures")).to_contain_text("AP")
    expect(page.locator(".verdict")).to_contain_text("so no loss could show")  # it is untrained
    sessions = map(onnxruntime.InferenceSession, (source, saved(page, "Download model.onnx")))
    before, after = (s.run(None, {s.get_inputs()[0].name: x.numpy()})[0] for s in sessions)
    assert after.shape == before.shape
