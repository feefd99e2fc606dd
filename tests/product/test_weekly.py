"""Plans and the gate: the weekly guide, and the same over HTTP."""

import json
import os
import shlex
import shutil
from pathlib import Path

import onnx
import pytest
from markdown_it import MarkdownIt

import secateur as library
from secateur.client import ServiceError
from secateur.report.summary import summarise
from secateur.spec.jobs import Outcome
from tests.product.kit import NAME, PRUNE, ROOT, blocks

pytestmark = pytest.mark.slow

SEARCH = {"type": "compress", "budget": {"macs": 0.5}, "minutes": 0.01, "epochs": 0, "images": 32}


def shapes(path):
    return sorted(tuple(tensor.dims) for tensor in onnx.load(path).graph.initializer)


def result_in(folder):
    return Outcome.model_validate_json(Path(folder, "result.json").read_bytes())


@pytest.fixture(scope="module")
def search(service, uploads):
    job = service.client.submit([SEARCH], **uploads)
    return job.id, service.client.wait(job)


def test_the_guide(secateur, service, project, monkeypatch):
    monkeypatch.setenv("SECATEUR_URL", service.url)
    shutil.copytree(project, ".", dirs_exist_ok=True)
    retrain = {"type": "train", "epochs": 1, "batch_size": 16, "keep": "last"}
    inputs = {"model": library.load_model("net.pt2"), "dataset": library.load_dataset("images")}
    library.run([retrain], **inputs).model.save("this_week.pt2")
    once, weekly = (
        shlex.split(os.path.expandvars(block.replace("\\\n", "")))[1:]
        for block in blocks(ROOT / "docs/weekly.md", "sh")
    )
    sooner = [f"--set=steps.0.{name}={SEARCH[name]}" for name in ("minutes", "epochs", "images")]
    assert secateur(*once, *sooner).status == 0 and result_in("search").accepted is None

    ran, result = secateur(*weekly), result_in("this-week")
    passes = result.before.top1 - result.after.top1 <= 0.01
    assert (ran.status, result.accepted) == ((0, True) if passes else (5, False)), ran.err
    assert shapes("this-week/model.onnx") == shapes("search/model.onnx")
    assert Path("this-week/model.onnx").read_bytes() != Path("search/model.onnx").read_bytes()
    assert "compress" not in [step.type for step in result.steps]
    assert json.loads(Path("this-week/plan.json").read_text()) == list(result.plan)
    heading = "### Accepted" if passes else "### Not accepted"
    assert Path("this-week/summary.md").read_text("utf-8").startswith(heading)


@pytest.mark.parametrize("where", ["here", "on a server"])
def test_a_missed_requirement_gives_status_5_and_keeps_the_files(secateur, service, project, where):
    command = ["run", "--model", project / "net.pt2", "--budget", "macs=0.5"]
    command += [] if where == "here" else ["--server", service.url]
    met = secateur(*command, "--require", "size_mb=1", "--out", "met")
    assert (met.status, result_in("met").accepted) == (0, True)
    missed = secateur(*command, "--require", "size_mb=1e-6", "--out", "missed", "--json")
    (reason,) = json.loads(missed.out)["result"]["unmet"]
    assert missed.status == 5 and f"not accepted: {reason}" in missed.err
    assert {"model.onnx", "plan.json", "summary.md"} <= {p.name for p in Path("missed").iterdir()}
    if where != "here":
        job = next(service.client.jobs())
        assert job.require.size_mb == 1e-6
        assert secateur("watch", job.id, "--server", service.url).status == 5


def test_names_stay_text_in_the_summary(search):
    name = f"{NAME} | **a** [b](c) `d` \\ &amp; #1\n# e"
    outcome = search[1].model_copy(update={"accepted": False, "unmet": (name,)})
    markdown = summarise(outcome, changed=True, title=name)
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    heading, reason, *_ = (token.children for token in tokens if token.type == "inline")
    flat = " ".join(name.split())
    assert [(part.type, part.content) for part in heading] == [("text", f"Not accepted: {flat}")]
    assert [(part.type, part.content) for part in reason] == [("text", flat)]
    (fence,) = (token for token in tokens if token.type == "fence")
    assert json.loads(fence.content) == list(outcome.plan)
    assert "table_open" in [token.type for token in tokens]
    assert "@all" not in summarise(outcome, changed=True, title="@all")


def test_a_search_goes_on_from_an_earlier_job(service, uploads, search):
    client, (earlier, found) = service.client, search
    more = client.wait(client.submit([{**SEARCH, "continue_from": earlier}], **uploads))
    assert more.after.macs <= found.before.macs / 2

    no_search = client.submit([PRUNE], **uploads).id
    for wrong, words in ((no_search, "no finished search"), (f"job_{'0' * 26}", "there is no job")):
        with pytest.raises(ServiceError, match=f"^continue_from: .*{words}"):
            client.submit([{**SEARCH, "continue_from": wrong}], **uploads)
