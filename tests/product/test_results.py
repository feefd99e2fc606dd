"""What the pages say of finished jobs, in Chromium."""

import pytest
from playwright.sync_api import expect

from secateur.architectures import catalog
from secateur_app.web import architectures
from tests.product.browsing import press, rename, visiting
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
    expect(page.get_by_role("row", name="Goal")).to_contain_text("50% of the MACs")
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


def test_compare_marks_a_best_only_among_like_scores(page, service, uploads):
    whole, _ = run(service, [{"type": "evaluate"}], **uploads)
    part, _ = run(service, [{"type": "evaluate", "images": 7}], **uploads)
    cut, result = run(service, [{**PRUNE, "budget": {"macs": 0.03}}], **uploads)
    score = page.get_by_role("row", name="Top-1 accuracy").last
    page.goto(f"/#/compare?jobs={whole},{part},{cut}")
    expect(score).to_contain_text("Not comparable: different samples")
    expect(score.locator("strong")).to_have_count(0)
    assert "`" in " ".join(result.warnings) and "`" not in page.locator("main").inner_text()
    page.goto(f"/#/compare?jobs={whole},{cut}")
    expect(score.locator("strong")).to_have_text(f"{result.before.score:.1%}")


def test_a_result_is_found_by_its_shown_name_and_its_loss_is_explained(page, service, uploads):
    job, result = run(service, [{"type": "quantize", "precision": "fp16"}], **uploads)
    page.goto(f"/#/jobs/{job}")
    shown = page.locator("section h2 a").inner_text()
    rename(page, "halved")
    page.goto("/#/models")
    page.get_by_label("Filter by name").fill(shown)
    expect(page.locator(".ticked a")).to_have_text([shown])
    page.get_by_role("link", name=shown).click()
    expect(page.locator(".facts")).to_contain_text("Precisionfp16")
    expect(page.locator(".facts")).to_contain_text("(model.fp16.onnx)")
    rename(page, "kept")
    assert [model.id for model in service.client.models(name="kept")] == [result.model]

    service.client.delete(result.model)
    press(page, "Download model.onnx")
    expect(page.locator("#alert")).to_contain_text("model.onnx was not saved: that model has been")
    page.goto(f"/#/jobs/{job}")
    expect(page.locator("main")).to_contain_text("The model that this job made has been deleted")


def test_the_architectures_on_offer_are_the_catalog_s():
    assert set(architectures.BUILT_IN) == {*catalog._NETWORKS, "convnet"}
    assert all(catalog.find(name).published for name in architectures.PUBLISHED)
