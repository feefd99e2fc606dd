"""What the pages say of finished jobs, in Chromium."""

import pytest
from playwright.sync_api import expect

from secateur.architectures import catalog
from secateur_app.web import architectures
from tests.product.browsing import visiting
from tests.product.kit import PRUNE

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, service):
    with visiting(browser, service.url, refusals=(404,)) as page:
        yield page


def run(service, steps, **fields):
    job = service.client.submit(steps, **fields)
    return job.id, service.client.wait(job)


def test_a_condensing_job_shows_its_own_score_and_compare_hides_nothing(page, service, uploads):
    trials = {"architectures": ["convnet:width=4,depth=1"], "seeds": 1, "epochs": 1}
    step = {"type": "condense", "images_per_class": 1, "method": "random", "evaluation": trials}
    job, result = run(service, [step], name="few images", **uploads)
    score = f"{result.steps[0].trials[0].condensed.mean:.1%}"
    assert score != f"{result.after.score:.1%}"
    page.goto("/#/jobs?name=few images")
    expect(page.locator(".listing tbody tr").first).to_contain_text(score)

    page.goto(f"/#/compare?jobs={job},job_{'0' * 26}")
    expect(page.get_by_role("row", name="Accuracy")).to_contain_text(score)
    expect(page.locator(".notes")).to_have_text("1 of the jobs has been deleted.")


def test_layers_and_lineage_outlive_deletions(page, service, uploads):
    step = {"type": "distill", "epochs": 4, "batch_size": 32}
    first, pruned = run(service, [PRUNE], name="first", **uploads)
    second, last = run(service, [step], name="second", **uploads | {"model": pruned.model})

    page.goto(f"/#/jobs/{second}")
    (taught,) = last.steps
    delivered = f"(iteration {taught.kept.iteration} of {taught.iterations})"
    expect(page.locator(".delivered")).to_contain_text(delivered)
    holdout = page.get_by_role("img", name="Holdout")
    expect(holdout.locator(".trace").first).to_be_attached()
    assert holdout.evaluate("chart => chart.layout.yaxis.range[1]") < 1.05
    page.goto(f"/#/compare?jobs={first},{second}")
    expect(page.get_by_role("row", name="Goal")).to_contain_text("budget.macs 0.5")
    expect(page.get_by_role("row", name="File size")).to_contain_text("kB")

    service.client.delete(second)
    service.client.delete(pruned.model)
    page.goto(f"/#/models/{last.model}")
    expect(page.locator("main")).to_contain_text("3 layers")
    expect(page.locator(".lineage a")).to_have_text(["net.pt2", "first", "second"])
    assert "previews" not in service.http.get(f"/v1/models/{last.model}").json()
    service.client.delete(first)
    page.reload()
    expect(page.locator(".lineage a")).to_have_text(["net.pt2", "second"])


def test_the_architectures_on_offer_are_the_catalog_s():
    assert set(architectures.BUILT_IN) == {*catalog._NETWORKS, "convnet"}
    assert all(catalog.find(name).published for name in architectures.PUBLISHED)
