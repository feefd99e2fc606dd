"""Long and changing lists, and a job's progress, in Chromium. No worker runs."""

import pytest
from playwright.sync_api import expect

from secateur.spec.trials import Design, Score, Stage, Trial, TrialLog
from secateur.store import assets, children, jobs, searches, tables
from secateur.store.database import now
from tests.product.browsing import confirming, press, visiting
from tests.service.deployment import Deployment
from tests.service.workload import NET

pytestmark = pytest.mark.slow

ANALYZE = {"type": "analyze"}
SEARCH = {"type": "compress", "max_drop": 0.01, "workers": 3}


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


def running_job(idle, name, step=ANALYZE):
    model = idle.client.add_model(**NET, name=f"model of {name}")
    data = idle.http.post("/v1/datasets", files={"file": ("data", b"unread")}).json()["id"]
    job = idle.client.submit([step], model=model, dataset=data, name=name).id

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
    page.clock.fast_forward(6_000)
    expect(panel).to_contain_text("90% · taking longer than expected")
    report(1.0, "done", step=None, eta_seconds=0.0)
    expect(panel).to_have_text("Writing the files99%")


def test_ticks_outlast_a_tab_but_not_their_job_and_a_queue_shows_its_order(page, idle):
    model = idle.client.add_model(**NET)
    late, _, early = (
        idle.client.submit([ANALYZE], model=model, name=f"queued {n}", priority=n) for n in range(3)
    )
    page.goto("/#/jobs?name=queued")
    rows = page.locator(".listing tbody tr")
    expect(rows.first).to_contain_text("priority 2")
    expect(rows.last).to_contain_text(f"{idle.client.job(late).ahead} jobs ahead")
    for name in ("queued 0", "queued 2"):
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("link", name="failed").click()
    expect(page.locator(".tabs [aria-current]")).to_have_text("failed")
    page.get_by_role("link", name="all", exact=True).click()
    expect(page.get_by_label("Select queued 2")).to_be_checked()
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
    idle.client.cancel(early)
    idle.client.delete(early)
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    assert late.id in page.url and early.id not in page.url


def test_a_running_search_shows_each_trial_as_it_comes(page, idle):
    job, report = running_job(idle, "searching", SEARCH)
    report(0.5, eta_seconds=60)

    def trial(latency, drop, **levels):
        design, shares = Design(levels=levels), {"latency": latency, "macs": latency}
        return Trial(
            asked=design,
            design=design,
            shares=shares,
            stages=[Stage(kind=kind, shares=shares) for kind in levels],
            plan=[{"type": "prune", "budget": {"macs": latency}}] * len(levels),
            divergence=drop,
            scored=None if drop is None else Score(score=0.9, drop=drop, interval=(0, 2 * drop)),
        )

    def show(*trials):
        log = TrialLog(trials=trials, metric="top1", split="val", samples=1200)
        with idle.database.write() as db:
            searches.save(db, job, 0, log)

    first = trial(1, 0), trial(0.5, 0.004, channels=0.5)
    show(*first)
    page.goto(f"/#/jobs/{job}")
    expect(page.locator(".progress")).to_contain_text("about 60 s left, and then the files")
    expect(page.locator(".search .lead")).to_contain_text("1,200 samples of val")
    expect(page.locator(".search .lead")).to_contain_text("No other worker helps at present.")
    with idle.database.write() as db:
        children.recruit(db, jobs.get(db, "default", job), 2, "a machine", 1)
    expect(page.locator(".search .lead")).to_contain_text("It has asked for 2 more slots.")
    rows, chart = page.locator(".search tbody tr"), page.get_by_role("img", name="Drop against")
    expect(rows.nth(1)).to_contain_text("2.0\N{MULTIPLICATION SIGN}0.4 points0.0 to 0.8 points")
    rows.nth(1).locator("summary").click()
    show(*first, trial(0.25, 0.11, channels=0.25), trial(0.99, None, ranks=0.9))
    expect(rows.nth(2)).to_contain_text("a large loss")
    expect(rows.nth(3)).to_contain_text("only timed")
    expect(rows.nth(1).locator("pre")).to_be_visible()
    expect(chart.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(3)
    drawn = chart.evaluate("chart => [chart.data[0].x, chart.data[0].y, chart.layout.shapes[0].y0]")
    assert drawn == [[1, 2, 4], [0, 0.4, 11], 1]

    idle.client.cancel(job)
    page.get_by_role("link", name="Start another job").wait_for()
    expect(rows).to_have_count(4)
