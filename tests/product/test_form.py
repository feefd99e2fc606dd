"""Wrong turns in the New job form, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.product.browsing import fits, press, saved, visiting
from tests.product.forms import arrays, file, open_form, refusal, request_of, upload
from tests.product.kit import PRUNE

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url, refusals=(404, 422)) as page:
        yield page


def test_a_job_goes_without_data_only_when_asked(page, uploads):
    open_form(page, uploads)
    dataset = page.locator("#dataset")
    press(dataset, "Change the dataset")
    expect(refusal(page)).to_contain_text("There is no dataset yet")
    upload(dataset, file("broken.zip", b"no archive"))
    expect(dataset.get_by_role("alert")).to_contain_text("upload it again")
    expect(refusal(page)).to_contain_text("dataset is not uploaded yet")
    page.reload()
    expect(refusal(page)).to_contain_text("There is no dataset yet")
    press(dataset, "Upload")
    expect(dataset.get_by_role("alert")).to_contain_text("Choose broken.zip again")

    page.get_by_label("Go on without data").check()
    assert request_of(page) == {
        "model": uploads["model"],
        "steps": [{"type": "prune", "budget": {"latency": 0.5}}],
    }
    page.get_by_role("radio", name="As fast as can be").check()
    expect(refusal(page)).to_have_text("Step 1 (compress) needs data; upload or choose a dataset")


def test_plain_fields_describe_a_model_and_a_removed_file_is_not_sent(page, service):
    page.goto("/")
    model = page.locator("#model")
    model.get_by_label("Choose a file").set_input_files(file("wrong.pt", b"no model"))
    press(model, "Remove the file")
    expect(model.locator("datalist option[value=lenet]")).to_be_attached()
    model.get_by_label("Architecture").fill("convnet:width=4,depth=1")
    model.locator("summary").click()
    fields = {"Input size": "3x8x8", "Mean": "half", "Std": "[0.2, 0.3, 0.4]"}
    for label, text in {**fields, "Classes": "['a, b', \"c\"]", "Number of classes": "2"}.items():
        model.get_by_label(label, exact=True).fill(text)
    press(model, "Upload")
    expect(model.get_by_role("alert")).to_contain_text("Mean: write numbers")
    model.get_by_label("Mean").fill("0.5")
    page.set_viewport_size({"width": 360, "height": 700})
    assert fits(page)
    press(model, "Upload")
    expect(model.locator(".badge")).to_have_text("ready")
    card = service.client.model(request_of(page)["model"]).card
    assert (card.input_size, card.classes) == ((3, 8, 8), ("a, b", "c"))
    assert (set(card.mean), card.std) == ({0.5}, (0.2, 0.3, 0.4))


def test_a_mismatch_stops_start_and_the_form_survives_back_and_reload(page, uploads):
    open_form(page, uploads)
    dataset = page.locator("#dataset")
    page.get_by_label("Percent of the parameters").fill("30")
    page.get_by_label("Name", exact=True).fill("kept")
    press(dataset, "Change the dataset")
    upload(dataset, arrays("seven.npz", classes=7))
    expect(page.locator("#pairing")).to_contain_text("do not go together")
    expect(page.locator("#pairing")).to_contain_text("“Number of classes” set to 7")
    expect(refusal(page)).to_contain_text("Change the model or the dataset")
    entered = request_of(page)
    assert entered["steps"][0]["budget"] == {"params": 0.3}
    assert entered["dataset"] != uploads["dataset"]

    def go_away_and_back():
        dataset.get_by_role("link", name="seven.npz").click()
        expect(page.locator("h1")).to_have_text("seven.npz")
        page.go_back()

    for turn in (go_away_and_back, page.reload):
        turn()
        expect(page.locator("#pairing")).to_contain_text("do not go together")
        assert request_of(page) == entered

    # The new upload is on offer, and arrow keys browse without choosing.
    press(dataset, "Change the dataset")
    menu = dataset.get_by_label("here already")
    expect(menu.locator("option").nth(1)).to_contain_text("seven.npz")
    menu.press("ArrowDown")
    menu.press("ArrowDown")
    assert menu.evaluate("menu => menu.selectedIndex") == 2 and "dataset" not in request_of(page)
    menu.select_option(uploads["dataset"])
    press(dataset, "Use this dataset")
    expect(dataset.locator(".badge")).to_have_text("ready")
    expect(page.locator("#pairing")).to_be_empty()
    assert request_of(page) == entered | uploads

    press(page, "Clear the form")
    expect(page.get_by_label("Name", exact=True)).to_be_empty()
    assert request_of(page).keys() == {"steps"}


def test_only_fields_in_use_block_start_and_they_say_so(page, uploads):
    open_form(page, uploads)
    page.get_by_label("Times as fast").fill("")
    expect(refusal(page)).to_contain_text("Times as fast:")
    page.get_by_label("Minutes to search").fill("-1")
    page.get_by_role("radio", name="My own steps").check()
    page.get_by_label("Steps, as JSON").fill('[{"type": "prune", "budget": {"macs": 7}}]')
    expect(refusal(page)).to_contain_text("Step 1 (prune), budget.macs")

    more = page.locator("#goal summary").first
    more.click()
    page.get_by_label("Batch size to time at").fill("0")
    more.click()
    expect(refusal(page)).to_contain_text("Batch size to time at:")
    expect(page.get_by_label("Batch size to time at")).to_be_focused()


@pytest.mark.parametrize(
    ("goal", "steps"),
    [
        ("Faster", [{"type": "compress", "budget": {"latency": 0.333333}, "minutes": 2}]),
        ("My own steps", [PRUNE, {"type": "distill", "epochs": 3}]),
    ],
)
def test_another_job_starts_from_the_same_goal(page, service, uploads, goal, steps):
    asked = {"name": "again", "steps": steps, "seed": 7, **uploads}
    asked["target"] = {"batch": 4, "processor": "arm"}
    job = service.http.post("/v1/jobs", json=asked).json()["id"]
    service.client.cancel(job)
    page.goto(f"/#/jobs/{job}")
    page.get_by_role("link", name="Start another job").click()
    expect(page.get_by_role("radio", name=goal)).to_be_checked()
    assert request_of(page) == asked


def test_a_model_that_was_deleted_meanwhile_is_named_plainly(page):
    page.goto(f"/#/?model=model_{'0' * 26}")
    expect(page.locator("#model").get_by_role("alert")).to_contain_text("has been deleted")
    expect(refusal(page)).to_contain_text("There is no model yet")


def test_limits_are_sent_and_the_decision_is_shown(page, service, uploads):
    open_form(page, uploads)
    page.get_by_role("radio", name="My own steps").check()
    page.get_by_label("Steps, as JSON").fill(json.dumps([PRUNE]))
    page.get_by_text("Accept the result only within limits").click()
    page.get_by_label("Largest file, in MB").fill("0.000001")
    page.get_by_label("Largest loss, in points").fill("90")
    page.get_by_label("Priority").fill("3")
    assert request_of(page)["require"] == {"size_mb": 1e-6, "max_drop": 0.9}
    press(page, "Start")
    expect(page.locator(".gate .badge")).to_have_text("not accepted")
    after = service.client.job(page.url.rpartition("/")[2]).result.after
    loss, size = (page.locator(".gate tbody tr").nth(n).locator("td") for n in range(2))
    lost = re.compile(rf"^{100 * after.drop:.4g} points?$")
    expect(loss).to_have_text(["Loss", "at most 90 points", lost, "met"])
    expect(size).to_have_text(["File", "at most 1 B", f"{1e3 * after.size_mb:.3g} kB", "missed"])
    expect(page.locator(".facts")).to_contain_text("Priority3")
    assert saved(page, "Save a summary").startswith(b"### Not accepted")
    assert json.loads(saved(page, "Download plan.json"))[0]["type"] == "prune"
    page.get_by_role("link", name="Start another job").click()
    expect(page.get_by_label("Largest file, in MB")).to_have_value("0.000001")
    expect(page.get_by_label("Largest loss, in points")).to_have_value("90")
    page.goto("/#/jobs")
    expect(page.locator(".listing tbody tr").first).to_contain_text("not accepted")
