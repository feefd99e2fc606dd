"""Long and changing lists, and a job's progress, in Chromium. No worker runs."""

import pytest
from playwright.sync_api import expect

from secateur.store import assets, tables
from secateur.store.database import now
from tests.product.browsing import confirming, press, visiting
from tests.service.deployment import Deployment
from tests.service.workload import NET

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("idle")) as deployment:
        yield deployment.start_api("--no-worker")


@pytest.fixture
def page(browser, idle):
    with visiting(browser, idle.url, refusals=(409,)) as page:
        yield page


def add_models(idle, names, **values):
    ids = [tables.new_id("model") for _ in names]
    with idle.database.write() as db:
        for id, name in zip(sorted(ids), names, strict=True):
            assets.add(db, "default", "model", id, {}, name=name, **{"status": "checking"} | values)
    return sorted(ids)


def running_job(idle, name):
    model = idle.client.add_model(**NET, name=f"model of {name}")
    job = idle.client.submit([{"type": "analyze"}], model=model, name=name).id

    def report(fraction, phase="scoring", step=0, eta_seconds=None):
        progress = {"step": step, "phase": phase, "fraction": fraction, "eta_seconds": eta_seconds}
        running = {"status": "running", "progress": progress, "lease_until": now() + 3600}
        with idle.database.write() as db:
            db.execute(tables.jobs.update().filter_by(id=job).values(running))

    report(0.1)
    return job, report


def test_old_records_are_found_and_stay_fresh(page, idle):
    oldest, second, *_ = add_models(idle, ["needle", *(f"hay {n}" for n in range(59))])
    page.goto("/")
    page.get_by_label("Search the models").fill("NEED")
    expect(page.get_by_label("Or a model that is here").locator("option")).to_have_count(1)
    press(page, "Use this model")
    expect(page.locator("#goal pre")).to_contain_text(oldest)

    page.get_by_role("link", name="Models", exact=True).click()
    search, rows = page.get_by_label("Filter by name"), page.locator(".ticked a")
    search.fill("needle")
    expect(rows).to_have_text(["needle"])
    search.fill("hay")
    expect(rows).to_have_count(50)
    press(page, "Show older")
    expect(rows).to_have_count(59)
    # A deletion among the newest pulls an older row onto the first page.
    idle.client.delete(idle.http.get("/v1/models?name=hay 58").json()["data"][0]["id"])
    with idle.database.write() as db:
        assets.update(db, second, name="hay, renamed")
    expect(rows).to_have_text([*(f"hay {n}" for n in range(57, 0, -1)), "hay, renamed"])


def test_a_click_survives_progress_and_back_keeps_ticks_and_filter(page, idle):
    _, report = running_job(idle, "busy")
    page.goto("/#/jobs")
    page.get_by_label("Filter by name").fill("bus")
    page.get_by_label("Select busy").check()
    page.get_by_role("link", name="busy").hover()
    page.mouse.down()
    report(0.5)
    expect(page.locator(".listing")).to_contain_text("50%, scoring")
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("busy")
    page.go_back()
    expect(page.get_by_label("Filter by name")).to_have_value("bus")
    expect(page.get_by_label("Select busy")).to_be_checked()


def test_refused_uploads_go_at_once_and_what_is_in_use_says_so(page, idle):
    running_job(idle, "user")
    error = {"code": "invalid_model", "detail": "no model"}
    add_models(idle, ["bad 1", "bad 2", "bad 3"], status="invalid", error=error)
    page.goto("/#/models")
    assert "3 models" in confirming(page, "Delete refused uploads")
    expect(page.locator(".badge.invalid")).to_have_count(0)
    page.get_by_label("Select model of user").check()
    confirming(page, "Delete")
    expect(page.locator("#alert")).to_contain_text("an unfinished job still needs this model")


def test_progress_promises_no_more_than_is_known(page, idle):
    job, report = running_job(idle, "slow")
    report(0.9, eta_seconds=2.7)
    page.clock.install()
    page.goto(f"/#/jobs/{job}")
    panel = page.locator(".progress")
    expect(panel).to_contain_text("90% · about 3 s left")
    page.clock.fast_forward(60_000)
    expect(panel).to_contain_text("90% · taking longer than expected")
    report(1.0, "done", step=None, eta_seconds=0.0)
    expect(panel).to_have_text("Writing the files99%")
