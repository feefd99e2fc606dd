"""The manual's commands and the files in examples/, with less data and less time to spend."""

import os
import re
import runpy
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import onnxruntime
import pytest
import torch
import typer.main
from torch.utils.data import DataLoader, TensorDataset

from secateur.spec.jobs import Job
from secateur_app.cli import app
from tests.product.kit import ROOT, blocks, shortened
from tests.tasks.problems import problem

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    example = runpy.run_path(f"{ROOT}/examples/sample_project.py")
    example["write_images"](folder / "images", every=16)
    torch.manual_seed(0)
    result = example["train"](folder / "images")
    assert result.after.top1 > 0.4
    result.model.save(folder / "net.pt2")
    net = example["Net"]()
    net.load_state_dict(result.model.state_dict())
    return folder, net


@pytest.fixture
def reader(sample, secateur, service, monkeypatch, tmp_path):
    """Types a page's commands, and gives what they printed."""
    shutil.copytree(sample[0], tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("SECATEUR_URL", service.url)
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.2")
    parse = Job.parse.__func__

    def parse_shortened(cls, fields):
        return parse(cls, {**fields, "steps": list(map(shortened, fields["steps"]))})

    monkeypatch.setattr(Job, "parse", classmethod(parse_shortened))

    def follow(page):
        printed = []
        for line in "".join(blocks(ROOT / page, "sh")).splitlines():
            if line != "python examples/sample_project.py":  # the `sample` fixture
                name, command = re.fullmatch(r"(?:(\w+)=\$\()?secateur (.*?)\)?", line).groups()
                ran = secateur(*shlex.split(os.path.expandvars(command)))
                assert ran.status == 0, (line, ran.err)
                printed.append(ran.out)
                monkeypatch.setenv(name or "LAST", ran.out.strip())
        return printed

    return follow


def test_the_quickstart(reader, sample):
    capture, compress = blocks(ROOT / "docs/quickstart.md", "python")
    exec(capture, names := {"net": sample[1]})
    (printed,) = reader("docs/quickstart.md")
    assert "Latency" in printed and "Report: fast/report.html" in printed
    assert onnxruntime.InferenceSession("fast/model.onnx").get_inputs()[0].shape[1:] == [1, 28, 28]
    exec(compress, names)
    assert Path("fast-too/report.html").is_file()


def test_the_page_on_ones_own_code(reader):
    case = problem("multilabel")
    x, y = case.arrays["x_train"], case.net(case.arrays["x_train"]).argmax(1)
    loaders = [DataLoader(TensorDataset(x[half::2], y[half::2]), 32) for half in (0, 1)]
    names = dict(zip(["train_loader", "test_loader"], loaders, strict=True))
    names |= {"net": case.net, "torch": torch, "secateur": import_module("secateur")}
    for block in blocks(ROOT / "docs/own-code.md", "python"):
        exec(block, names)
    assert names["result"].after.metric == "recall"
    (got,) = onnxruntime.InferenceSession("small.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), names["small"](x), atol=1e-4, rtol=0)


def test_the_command_line_page_and_its_recipes(reader):
    reader("docs/cli.md")
    assert {path.name for path in Path("original").iterdir()} == {"model.safetensors"}
    assert Path("pruned/model.int8.onnx").is_file() and Path("pruned/report.html").is_file()
    page = (ROOT / "docs/cli.md").read_text()
    assert all(f"examples/{recipe.name}" in page for recipe in Path("examples").glob("*.yaml"))


@pytest.mark.parametrize("name", ["library", "service"])
def test_an_example(reader, name):
    runpy.run_path(f"examples/{name}.py", run_name="__main__")
    assert Path(f"from-{name}/report.html").is_file()
    assert Path(f"from-{name}/model.onnx").stat().st_size < Path("net.pt2").stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_link_of_a_page_exists(page):
    text = "".join(blocks(page, "sh|bash|console|shell")).replace("\\\n", "")
    for line in re.findall(r"(?:^|[(/ ])secateur ([a-z][^#|>)\n&]*)", text, re.MULTILINE):
        command, words = typer.main.get_command(app), line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known, line
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_of_steps_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_steps.py")
    current = generator["PAGE"].read_text("utf-8") == generator["generate"]()
    assert current, "run `python docs/generate_steps.py`"
