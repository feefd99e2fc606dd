"""Uploading through the pages, in Chromium."""

import pytest
from playwright.sync_api import expect

from secateur.report.figures import size
from tests.product.browsing import press, visiting
from tests.product.forms import file, open_form, request_of, upload

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url, refusals=("ERR_CONNECTION_RESET",)) as page:
        yield page


def test_an_upload_leaves_nothing_to_the_next_and_shows_what_it_had(page, service, project):
    page.goto("/")
    model = page.locator("#model")
    model.get_by_label("Name of the model").fill("twin, swapped")
    model.locator("summary").click()
    model.get_by_label("Channel order").select_option("bgr")
    upload(model, project / "net.pt2")
    expect(model.locator(".given")).to_have_text("Uploaded with Channel order: bgr")
    stored = service.client.model(request_of(page)["model"]).files["model.safetensors"]
    for fact in ("Channel orderBGR", "Precisionfloat", f"File{size(stored.size)}"):
        expect(model.locator(".facts")).to_contain_text(fact)

    page.reload()
    press(model, "Change the model")
    press(model, "Upload")
    expect(model.get_by_role("alert")).to_have_text("Choose a file first.")
    upload(model, project / "net.pt2")
    expect(model.locator(".facts")).to_contain_text("Channel orderRGB")
    second = service.client.model(request_of(page)["model"])
    assert (second.name, second.options) == ("net.pt2", {})
    service.client.delete(second)

    page.goto("/#/models?name=twin")
    expect(page.locator(".ticked")).to_have_text("twin, swappedChannel order: bgr")


def test_upload_on_a_list_leads_to_an_empty_form(page, uploads):
    open_form(page, uploads)
    for kind, other in (("model", "dataset"), ("dataset", None)):
        page.get_by_role("link", name=f"{kind.title()}s", exact=True).click()
        page.get_by_role("link", name="Upload", exact=True).click()
        expect(page.locator(f"#{kind}").get_by_label("Choose a file")).to_be_focused()
        assert request_of(page).keys() - {"steps"} == {other} - {None}


@pytest.mark.parametrize("stop", ["Clear the form", "Stop the upload"])
def test_an_upload_can_be_stopped(page, stop):
    page.goto("/")
    dataset = page.locator("#dataset")
    page.route(
        "**/v1/datasets", lambda route: None if route.request.method == "POST" else route.fallback()
    )
    upload(dataset, file("slow.zip", b"never arrives"))
    expect(dataset.get_by_role("progressbar")).to_be_attached()
    with page.expect_event("requestfailed") as failed:
        press(page, stop)
    assert failed.value.method == "POST" and "ABORTED" in failed.value.failure
    expect(dataset.get_by_role("button", name="Upload", exact=True)).to_be_visible()
    expect(dataset.get_by_role("alert")).to_have_count(0)


def test_a_broken_connection_does_not_blame_the_file(page):
    page.goto("/")
    dataset = page.locator("#dataset")
    expect(dataset).to_be_visible()
    page.route(
        "**/v1/datasets",
        lambda route: (
            route.abort("connectionreset") if route.request.method == "POST" else route.fallback()
        ),
    )
    upload(dataset, file("sound.zip", b"sound"))
    alert = dataset.get_by_role("alert")
    expect(alert).to_contain_text("connection to the service broke off")
    expect(alert).not_to_contain_text("file")
    expect(dataset.locator(".drop")).to_contain_text("sound.zip")
