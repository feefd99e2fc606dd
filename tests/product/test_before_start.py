"""What the New job form says before a job is queued, in Chromium."""

import io
import json
import zipfile

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import secateur
from secateur.client import FailedError
from secateur.spec.metrics import METRICS
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.service import DatasetUpload, ModelUpload
from secateur.spec.tasks import TASKS
from secateur_app import hub_names
from tests.language import kit as language
from tests.product.browsing import press, visiting
from tests.product.forms import file, open_form, refusal, request_of, upload

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url, refusals=(422,)) as page:
        yield page


def boxes(project):
    """A few of the project's images, with a box each in COCO's format."""
    paths = sorted((project / "images").rglob("*.png"))[:12]
    coco = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 12, "height": 12} for n in range(12)
        ],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [2, 2, 6, 6]} for n in range(12)
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("annotations.json", json.dumps(coco))
        for number, path in enumerate(paths):
            archive.write(path, f"{number}.png")
    return file("boxes.zip", content.getvalue())


def test_a_detector_of_no_known_layout_is_refused_with_a_way_out(page, service, project, tmp_path):
    grid = secateur.capture(nn.Conv2d(3, 6, 4, stride=4), torch.zeros(2, 3, 12, 12))
    grid.save(path := tmp_path / "grid.onnx")
    page.goto("/")
    model, pairing = page.locator("#model"), page.locator("#pairing")
    upload(model, path)
    upload(page.locator("#dataset"), boxes(project))
    expect(pairing).to_contain_text("the model again with “Task” set to outputs")
    expect(refusal(page)).to_contain_text("Change the model or the dataset")

    def evaluate():
        inputs = {kind: request_of(page)[kind] for kind in ("model", "dataset")}
        return service.client.wait(service.client.submit([{"type": "analyze"}], **inputs))

    with pytest.raises(FailedError) as failed:
        evaluate()
    asked = {kind: request_of(page)[kind] for kind in ("model", "dataset")}
    assert service.http.get("/ui/pairing", params=asked).json()["mismatch"] in str(failed.value)

    press(model, "Change the model")
    model.locator("summary").click()
    model.get_by_label("Task").select_option("outputs")
    upload(model, path)
    expect(model.locator(".badge")).to_have_text("ready")
    expect(pairing.get_by_role("alert")).to_have_count(0)
    assert evaluate().steps[0].type == "analyze"


def test_a_goal_that_cannot_work_or_asks_nothing_is_pointed_out(page, service, uploads):
    open_form(page, uploads)
    goal = page.locator("#goal")
    alert, metric = goal.get_by_role("alert"), goal.get_by_label("Score by")
    suitable = TASKS["classification"].metrics
    expect(metric.locator("option:not([hidden])")).to_have_count(1 + len(suitable))
    metric.select_option("miou")  # as a draft for another model leaves it
    expect(alert).to_contain_text(f"miou does not suit it; choose from {', '.join(suitable)}")
    jobs = len([*service.client.jobs()])
    with page.expect_response("**/ui/review"):
        press(page, "Start")
    metric.select_option("f1")
    expect(alert).to_have_count(0)

    page.get_by_label("Megabytes").fill("5")
    expect(page.locator("#remarks")).to_contain_text("fits into 5 MB already")
    with page.expect_response("**/ui/review"):
        page.get_by_label("Megabytes").fill("0.002")
    expect(page.locator("#remarks")).to_be_empty()

    page.get_by_role("radio", name="Fewer bits").check()
    press(page, "Change the dataset")
    page.get_by_label("Go on without data").check()
    expect(alert).to_contain_text("Step 1 (quantize) needs data")
    assert len([*service.client.jobs()]) == jobs


def test_a_mean_of_0_to_255_and_a_hub_name_get_their_fix(page, project, uploads):
    page.goto(f"/#/?dataset={uploads['dataset']}")
    model = page.locator("#model")
    for given in ("org/tiny-net", "https://huggingface.co/org/tiny-net"):
        model.get_by_label("Architecture").fill(given)
        press(model, "Upload")
        expect(model.get_by_role("alert")).to_contain_text("give hf:org/tiny-net as")
    model.get_by_label("Architecture").fill("")
    model.locator("summary").click()
    model.get_by_label("Mean").fill("102")
    model.get_by_label("Std").fill("63.75")
    upload(model, project / "net.pt2")
    expect(page.locator("#pairing")).to_contain_text("“Mean” 0.4, 0.4, 0.4 and “Std” 0.25,")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("https://huggingface.co/gpt2", "hf:gpt2"),
        ("hf.co/org/net/tree/main?x=1", "hf:org/net"),
        ("https://huggingface.co/org/net/tree/v2", "hf:org/net@v2"),
        ("https://huggingface.co/org/net/resolve/main/model.onnx", None),
        ("https://huggingface.co/datasets/org", None),
        ("hf:org/net", None),
        ("convnet:width=4", None),
    ],
)
def test_only_a_model_s_page_or_name_is_taken_for_one(given, meant):
    assert hub_names.meant_by(given) == meant


def test_a_language_model_gets_its_own_runtime_and_needs_no_data(page, tmp_path):
    page.goto("/")
    model = page.locator("#model")
    model.get_by_label("Choose a folder").set_input_files(
        language.save(language.network(), tmp_path)
    )
    press(model, "Upload")
    expect(model.locator(".facts")).to_contain_text("language modeling")
    page.get_by_label("Go on without data").check()
    page.get_by_role("radio", name="As fast as can be").check()
    expect(page.locator("#remarks")).to_contain_text("Perplexity is compared by ratio")
    offered = page.get_by_label("Runtime to time in").locator("option:not([hidden])")
    expect(offered).to_have_text(["llama.cpp", "transformers"])
    page.get_by_label("Megabytes").fill("0.1")
    request = request_of(page)
    assert (request["steps"][0]["type"], request["target"]) == (
        "compress",
        {"runtime": "llama.cpp"},
    )


def test_the_form_offers_all_that_the_tables_and_the_uploads_have(page):
    page.goto("/")
    for label, table in (("Task", TASKS), ("Score by", METRICS), ("Runtime to time in", RUNTIMES)):
        options = page.get_by_label(label, exact=True).locator("option")
        expect(options.last).to_be_attached()
        assert set(options.all_text_contents()) - {"automatic"} == set(table)
    names = page.locator("[name]").evaluate_all("all => all.map(control => control.name)")
    wanted = {
        f"{s.__name__}.{name}" for s in (ModelUpload, DatasetUpload) for name in s.model_fields
    }
    assert wanted - set(names) == {"ModelUpload.pretrained"}  # a published name implies it
