"""A search's page, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from secateur.report.figures import times
from secateur.spec.jobs import Job, Outcome
from secateur_app.web.trials import searches
from tests.product.browsing import fits, press, visiting
from tests.product.forms import request_of

pytestmark = pytest.mark.slow

SEARCH = {
    "type": "compress",
    "budget": {"params": 0.02},
    "minutes": 0.02,
    "epochs": 0,
    "images": 32,
}


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url) as page:
        yield page


@pytest.fixture(scope="module")
def search(service, uploads):
    """Its budget leaves too little of the model to work."""
    job = service.client.submit([SEARCH], name="ruinous", seed=3, **uploads)
    service.client.wait(job)
    return service.client.job(job)


def test_each_candidate_has_its_recipe_figures_plan_and_warning(page, service, search):
    (found,) = search.result.steps
    assert found.chosen.drop > 0.05
    page.goto(f"/#/jobs/{search.id}")
    section = page.locator(".search")
    expect(section.locator(".lead")).to_contain_text(f"{found.images} samples of {found.split}")
    chosen = section.locator("tr.choice")
    for words in ("channels", "chosen", "a large loss", times(found.chosen.speedup)):
        expect(chosen).to_contain_text(words)
    expect(chosen).to_contain_text(f"{100 * found.chosen.drop:.1f} points")
    chosen.locator("summary").click()
    assert json.loads(chosen.locator("pre").inner_text()) == search.result.plan
    expect(section.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(
        len(found.tried)
    )
    links = section.get_by_role("link", name="Files of trial")
    targets = links.evaluate_all("all => all.map(link => link.hash.split('/').at(-1))")
    assert sorted(targets) == sorted(each.model for each in found.frontier)
    expect(page.locator("#checkpoints")).to_be_hidden()
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    expect(section.locator(".point").first).to_be_attached()
    assert fits(page)

    chosen.get_by_role("link", name="Files of trial").click()
    expect(page.locator(".evidence")).to_contain_text("a large loss")
    assert fits(page)
    page.get_by_role("link", name="Use in a job").click()
    expect(page.locator("#model .evidence")).to_contain_text("a large loss")


def test_a_search_goes_on_from_its_page(page, service, search, uploads):
    page.goto(f"/#/jobs/{search.id}")
    page.get_by_role("link", name="Go on searching").click()
    expect(page.locator(".chosen .badge")).to_have_text(["ready", "ready"])
    assert request_of(page)["steps"] == [{**SEARCH, "continue_from": search.id}]
    page.get_by_label("Seed", exact=True).last.fill("4")
    expect(page.locator("#goal").get_by_role("alert")).to_contain_text("had another seed")
    page.get_by_label("Seed", exact=True).last.fill("3")

    idle = {"max_drop": 0.001, "cuts": [], "int8": False}
    step = {"type": "compress", **idle, "minutes": 0.01, "continue_from": search.id}
    page.get_by_label("Steps, as JSON").fill(json.dumps([step]))
    press(page, "Start")
    expect(page.locator(".verdict")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("the search goes on from")
    # Every drop is in the headline's unit, and says which samples it is of.
    expect(page.locator(".verdict .notes").last).to_contain_text("within a drop of 0.1 points")
    expect(page.locator(".verdict .basis").first).to_contain_text("30 samples of the test")
    expect(page.locator(".search .lead")).to_contain_text("30 samples of test (search half)")
    notes = " ".join(page.locator(".verdict .notes").all_inner_texts())
    assert not re.search(r"\b0\.\d{4}|frontier|`", notes)


def test_a_plan_is_applied_to_another_model(page, service, search, project, uploads):
    other = service.client.add_model(project / "net.pt2", name="next week")
    page.goto(f"/#/jobs/{search.id}")
    page.locator("tr.choice summary").click()
    page.get_by_role("link", name="Apply this plan").click()
    expect(page.locator("#model").get_by_role("button", name="Upload", exact=True)).to_be_visible()
    wanted = {"dataset": uploads["dataset"], "steps": search.result.plan, "seed": 3}
    assert request_of(page) == wanted
    page.go_back()
    page.get_by_role("link", name="Apply the plan").click()
    page.get_by_label("Or a model that is here").select_option(other.id)
    press(page, "Use this model")
    expect(page.locator(".chosen .badge")).to_have_text(["ready", "ready"])
    assert request_of(page) == wanted | {"model": other.id}
    press(page, "Start")
    expect(page.locator(".verdict")).to_be_visible()
    again = service.client.job(page.url.rpartition("/")[2])
    assert again.result.after.params == search.result.after.params


def test_a_search_of_a_release_that_kept_no_log_shows_its_candidates(search):
    stored = search.result.model_dump()
    (step,) = stored["steps"]
    step["log"] = step["plan"] = None
    for candidate in (step["chosen"], *step["frontier"], *step["tried"]):
        del candidate["plan"]
    (table,) = searches(Job.parse({"steps": [SEARCH]}), {}, Outcome.model_validate(stored))
    assert [row.drop for row in table.rows] == [each["drop"] for each in step["tried"]]
    assert [row.speedup for row in table.rows if row.chosen] == [step["chosen"]["speedup"]]
    assert {row.model for row in table.rows} - {None} == {c["model"] for c in step["frontier"]}
