"""The pages and the report, in Chromium."""

import hashlib
import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.product.browsing import confirming, fits, press, saved, visiting
from tests.product.kit import CLASSES, NAME, PRUNE
from tests.service.deployment import Deployment

pytestmark = pytest.mark.slow


def test_upload_submit_watch_and_download(browser, service, project):
    with visiting(browser, service.url) as page:
        page.goto("/")
        model, dataset = page.locator("#model"), page.locator("#dataset")
        model.get_by_label("Choose a file").set_input_files(project / "net.pt2")
        press(model, "Upload")
        expect(model).to_contain_text("3 layers")
        dataset.get_by_label("Choose a folder").set_input_files(project / "images")
        press(page, "Start")
        expect(page.get_by_role("alert")).to_contain_text("dataset is not uploaded yet")
        press(dataset, "Upload")
        expect(dataset.locator(".chips li")).to_have_text(CLASSES)
        expect(dataset.locator(".samples img")).to_have_count(10)

        command = page.locator("#goal pre")
        expect(command).to_contain_text('"type":"compress","budget":{"latency":0.5}')
        page.get_by_label("Points of accuracy").fill("0.5")
        expect(command).to_contain_text('"max_drop":0.005')
        page.get_by_role("radio", name="My own steps").check()
        page.get_by_label("Steps, as JSON").fill(json.dumps([PRUNE, {"type": "distill"}]))
        page.get_by_label("Name", exact=True).fill(NAME)
        curl = ["bash", "-c", command.inner_text() + " --noproxy '*' --silent"]
        twin = json.loads(subprocess.run(curl, capture_output=True, check=True).stdout)
        press(page, "Start")

        expect(page.locator("h1")).to_have_text(NAME)
        expect(page.locator(".verdict h2")).to_contain_text("smaller")
        expect(page.get_by_role("log")).to_contain_text("Succeeded")
        expect(page.locator(".curves .scatterlayer .trace").first).to_be_attached()
        job = service.client.job(page.url.rpartition("/")[2])
        assert (twin["name"], twin["model"], twin["steps"]) == (NAME, job.model, list(job.steps))
        digest = hashlib.sha256(saved(page, "Download model.onnx")).hexdigest()
        assert digest == service.client.model(job.result.model).files["model.onnx"].sha256
        assert saved(page, "Download as CSV").startswith(b"step,iteration,loss")
        report = service.folder / "saved.html"
        with page.expect_download() as download:
            press(page, "Save the report")
        assert download.value.suggested_filename == f"{job.id}.html"
        download.value.save_as(report)

        page.set_viewport_size({"width": 360, "height": 700})
        page.locator("section h2").get_by_role("link").click()
        expect(page.locator(".lineage a")).to_have_text(["net.pt2", NAME, NAME])
        assert fits(page)
        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_role("link", name="succeeded").click()
        expect(page.locator(".tabs [aria-current]")).to_have_text("succeeded")
        page.get_by_role("searchbox").fill("onerror")
        for row in range(2):
            page.get_by_role("checkbox").nth(row).check()
        press(page, "Compare")
        expect(page.locator(".comparison thead a")).to_have_text([NAME, NAME])
        assert fits(page)

    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark", "offline": True}
    with visiting(browser, report.as_uri(), **phone) as page:
        page.goto(report.as_uri())
        expect(page.locator("#widths .barlayer .point")).to_have_count(6)
        expect(page.locator("#training .scatterlayer .trace").first).to_be_attached()
        assert sorted(page.locator("#classes bdi").all_text_contents()) == CLASSES
        assert fits(page)


def test_cancelled_and_failed_work_says_what_to_do(browser, service, uploads):
    steps = [{"type": "train", "epochs": 100_000, "checkpoint_every": 5}]
    job = service.client.submit(steps, name="long", **uploads)
    with visiting(browser, service.url) as page:
        page.goto(f"/#/jobs/{job.id}")
        expect(page.locator(".progress")).to_contain_text("Step 1 of 1, train")
        assert "cannot be resumed" in confirming(page, "Cancel", agree=False)
        # Checkpoints are listed while the job runs, each under a name of its own.
        checkpoints = page.locator("#checkpoints a")
        expect(checkpoints.nth(1)).to_have_text(re.compile(r"^long, step 1, iteration \d+$"))
        assert checkpoints.nth(0).inner_text() != checkpoints.nth(1).inner_text()
        assert service.client.job(job.id).status == "running"
        confirming(page, "Cancel")
        page.get_by_role("link", name="Start another job").click()
        expect(page.locator("#goal pre")).to_contain_text(uploads["dataset"])

        model = page.locator("#model")
        press(model, "Change the model")
        junk = {"name": "<b>.pt", "mimeType": "text/plain", "buffer": b"not a model"}
        model.get_by_label("Choose a file").set_input_files(junk)
        press(model, "Upload")
        expect(model.get_by_role("alert")).to_contain_text("<b>.pt")
        expect(model.get_by_role("alert")).to_contain_text("upload it again")
        assert not service.http.get("/v1/models", params={"name": "<b>.pt"}).json()["data"]


def test_the_pages_work_with_a_key(browser, tmp_path):
    (tmp_path / "data.zip").write_bytes(b"zipped")
    with Deployment(tmp_path) as deployment:
        key = deployment.command("keys", "create", "--project", "orchard").stdout.strip()
        with visiting(browser, deployment.start_api("--no-worker").url, (401,)) as page:
            page.goto("/#/jobs")
            page.get_by_label("API key").fill("wrong")
            press(page, "Continue")
            expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
            page.get_by_label("API key").fill(key)
            press(page, "Continue")
            page.get_by_role("link", name="Start a job").click()
            expect(page.locator("#project")).to_have_text("Project orchard")
            assert key not in page.locator("#goal pre").inner_text()

            dataset = page.locator("#dataset")
            dataset.get_by_label("Choose a file").set_input_files(tmp_path / "data.zip")
            press(dataset, "Upload")
            expect(dataset).to_contain_text("no worker is running")
            dataset.get_by_role("link", name="data.zip").click()
            assert saved(page, "Download data.zip") == b"zipped"

            # The key is revoked, and another project's is given in the same tab.
            page.get_by_role("link", name="New job").click()
            page.get_by_label("Name", exact=True).fill("the orchard's secret")
            other = deployment.command("keys", "create", "--project", "meadow").stdout.strip()
            deployment.rows("UPDATE keys SET revoked_at = 1 WHERE project = :id", "orchard")
            page.get_by_role("link", name="Jobs", exact=True).click()
            page.get_by_label("API key").fill(other)
            press(page, "Continue")
            page.get_by_role("link", name="Start a job").click()
            expect(page.get_by_label("Name", exact=True)).to_be_empty()
            assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")
            expect(page.locator("#goal pre")).not_to_contain_text("dataset_")
            press(page, "Sign out")
            expect(page.get_by_label("API key")).to_be_focused()


def test_a_report_opens_in_a_tab_where_calls_carry_a_key(browser, service, uploads):
    """The tab is then a blob, under the page's own policy on scripts."""
    job = service.client.submit([PRUNE], **uploads)
    with visiting(browser, service.url) as page:
        page.goto("/#/models")
        service.client.wait(job)
        with page.expect_popup() as popup:
            page.evaluate(
                "async (path) => open(URL.createObjectURL(await (await fetch(path)).blob()))",
                f"/v1/jobs/{job.id}/report",
            )
        expect(popup.value.locator("#widths .barlayer .point")).to_have_count(6)


def test_the_api_reference_works_offline(browser, service):
    with visiting(browser, service.url) as page:
        page.goto("/docs")
        operation = page.locator("#operations-jobs-get_report")
        operation.get_by_text("Get Report").click()
        expect(operation).to_contain_text("did you mean 'budget'?")
