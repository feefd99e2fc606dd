"""The report, as the library writes it."""

import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import secateur
from secateur.report.page import Report, render, with_code
from secateur.report.verdict import judge
from secateur.spec.evaluation import EvaluateResult, Measures
from secateur.spec.events import Point
from secateur.spec.jobs import Job, Outcome
from secateur.spec.speed import Comparison, Speed, Target
from tests.product.kit import CLASSES, NAME

X = "\N{MULTIPLICATION SIGN}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags and text.strip():
            self.texts.setdefault(self.tags[-1][0], []).append(text)

    @property
    def sections(self):
        return [attributes["id"] for tag, attributes in self.tags if tag == "section"]

    @property
    def charts(self):
        return json.loads(self.texts["script"][0])


def decode(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2]))))


@pytest.fixture(scope="module")
def cut(project, tmp_path_factory):
    """A job harsh enough to change some answers."""
    model, data = (
        secateur.load_model(project / "net.pt2"),
        secateur.load_dataset(project / "images"),
    )
    steps = [
        {"type": "prune", "budget": {"macs": 0.2}, "method": "magnitude"},
        {"type": "distill", "epochs": 1, "batch_size": 16},
        {"type": "quantize", "images": 16},
    ]
    result = secateur.run(steps, model=model, dataset=data)
    path = result.save(tmp_path_factory.mktemp("result"), title=NAME)
    return result, path.parent, Page(path.read_text("utf-8"))


def test_the_page_fetches_nothing_and_names_stay_text(cut):
    _, _, page = cut
    addresses = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert addresses and all(address.startswith("data:") for address in addresses)
    assert not [key for _, attributes in page.tags for key in attributes if key.startswith("on")]
    assert {NAME, *CLASSES} <= set(page.texts["bdi"])
    assert page.sections == ["widths", "training", "classes", "changes", "files", "steps", "plan"]


def test_widths_are_those_of_the_layers(cut):
    result, _, page = cut
    widths = {row["before"]["name"]: row for row in page.charts["widths"]}
    for name in ("0.0", "1.0"):
        after = result.model.get_submodule(name).out_channels
        assert (widths[name]["before"]["width"], widths[name]["after"]["width"]) == (16, after)
    assert sum(row["after"]["macs"] for row in widths.values()) == result.after.macs


def test_the_code_on_the_page_gives_the_reported_scores(cut, project, monkeypatch, capsys):
    result, folder, page = cut
    monkeypatch.chdir(folder)
    snippets = [code for code in page.texts["code"] if code.startswith("import ")]
    assert len(snippets) == len(list(folder.glob("m*"))) >= 4
    hits = dict.fromkeys(CLASSES, 0)
    for image in (project / "images" / "test").glob("*/*.png"):
        shutil.copy(image, "image.jpg")
        exec(snippets[0], {})
        hits[image.parent.name] += capsys.readouterr().out == f"{image.parent.name}\n"
    assert "model.int8.onnx" in snippets[0]
    assert sum(hits.values()) / 60 == pytest.approx(result.after.top1)
    classes = result._report.previews.classes
    assert {row.name: round(15 * row.after) for row in classes} == hits
    assert [row.after - row.before for row in classes] == sorted(
        r.after - r.before for r in classes
    )
    for code in snippets[1:]:
        exec(code, {})


def test_a_changed_answer_shows_its_own_image(cut, project):
    result, _, _ = cut
    source, changes = secateur.load_model(project / "net.pt2"), result._report.previews.changes
    assert len(changes) == min(16, round(60 * (1 - result.after.agreement))) > 0
    for change in changes:
        pixels = decode(change.picture)
        files = (project / "images" / "test" / change.label).iterdir()
        assert any(np.array_equal(pixels, Image.open(file)) for file in files)
        image = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.4) / 0.25
        assert CLASSES[source(image).argmax()] == change.before != change.after


def test_a_segmenter_gets_overlays(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
    data = secateur.load_dataset({"x": images, "y": images[..., 0] // 128}, classes=["dim", "red"])
    model = secateur.capture(nn.Conv2d(3, 2, 1), torch.zeros(2, 3, 16, 16))
    result = secateur.run([{"type": "mask", "sparsity": 0.5}], model=model, dataset=data)
    page = Page(result.save(tmp_path).read_text("utf-8"))
    assert page.sections == ["training", "classes", "masks", "files", "steps", "plan"]
    assert page.texts["figcaption"] == ["Image", "Label", "Before", "After"] * 3
    assert "mIoU" in page.texts["h1"][0]
    scene = result._report.previews.overlays[0]
    plain, tinted = (decode(picture).astype(float) for picture in (scene.picture, scene.label))
    for swatch, where in zip(result._report.previews.legend, (False, True), strict=True):
        tint = (tinted - 0.4 * plain)[(plain[..., 0] >= 128) == where] / 0.6
        assert np.abs(tint - list(bytes.fromhex(swatch.color[1:]))).max() < 3


def test_inputs_that_are_not_images_get_no_pictures(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    data = secateur.load_dataset({"x": vectors, "y": (vectors[:, 0] > 0).astype(int)})
    model = secateur.capture(nn.Linear(6, 2), torch.zeros(2, 6))
    result = secateur.run([{"type": "mask", "sparsity": 0.5}], model=model, dataset=data)
    page = Page(result.save(tmp_path).read_text("utf-8"))
    assert "img" not in dict(page.tags)
    assert "Zeros cost as much time" in " ".join(page.texts["p"])


def outcome(ratio, error=0.01, top1=0.9, params=250):
    spreads = {"before_spread": 0, "after_spread": 0, "error": error, "rounds": 9}
    latency = Comparison(metric="latency", before=2, after=2 * ratio, ratio=ratio, **spreads)
    speed = Speed(
        target=Target(), hardware="a chip", runtime="r", speedup=1 / ratio, latency=latency
    )
    before = Measures(macs=1000, params=1000, top1=top1 and 0.9)
    after = Measures(macs=500, params=params, top1=top1)
    steps = [EvaluateResult(macs=0, params=0)]
    return Outcome(before=before, after=after, steps=steps, speed=speed)


@pytest.mark.parametrize(
    ("given", "headline"),
    [
        (
            outcome(0.5, top1=0.888),
            f"2.0{X} as fast and 4.0{X} smaller, for 1.2 points of accuracy",
        ),
        (outcome(0.8, params=1000), f"1.25{X} as fast, with no loss of accuracy"),
        (outcome(0.9, error=0.2), f"No faster but 4.0{X} smaller, with no loss of accuracy"),
        (outcome(1.5, top1=None), f"1.50{X} slower but 4.0{X} smaller, with accuracy unmeasured"),
    ],
)
def test_the_verdict_claims_only_what_was_measured(given, headline):
    verdict = judge(given, changed=True)
    assert verdict.headline == headline
    assert "a chip" in verdict.basis[0]


def test_long_series_are_thinned_but_keep_rare_and_last_values():
    points = [Point(0, n, {"loss": 1 / n, "lr": float("nan")}) for n in range(1, 5001)]
    points[1232] = Point(0, 1233, {"holdout_score": 0.5})
    html = render(Report(Job.parse({"steps": [{"type": "train"}]}), outcome(0.5), points=points))
    kept = {point["iteration"]: point["values"] for point in Page(html).charts["points"]}
    assert len(kept) <= 601
    assert (kept[1233], kept[5000]) == ({"holdout_score": 0.5}, {"loss": 0.0002})
    assert not re.search(r'(src|href)="http', html)


def test_backticks_in_a_message_become_code_and_the_rest_stays_text():
    html = with_code("raise `minutes` for <b>`a<b`</b>, or `")
    assert html == ("raise <code>minutes</code> for &lt;b&gt;<code>a&lt;b</code>&lt;/b&gt;, or `")
