"""The manual's commands and the files in examples/, with less data and less time to spend."""

import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import typer.main
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secateur as library
from secateur.spec.jobs import Job
from secateur_app.cli import app
from tests.detection import nets as detectors
from tests.detection import scenes
from tests.onnx.exports import export
from tests.product.kit import ROOT, blocks, shortened
from tests.prune.kit import Kit
from tests.tasks.problems import problem
from tests.text import kit as texts

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_NET = "convnet:depth=2,width=8"


def code(page, language):
    """A page's blocks, with a small network for its real ones, and folders for the Hub's names."""
    found = (block.replace("\\\n", "") for block in blocks(ROOT / page, language))
    small = (re.sub(r"cifar_resnet56|torchvision:resnet18", SMALL_NET, block) for block in found)
    return [block.replace("--model hf:", "--model ") for block in small]


def saved(folder="secateur-out"):
    return json.loads(Path(folder, "result.json").read_text())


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
    known = library.load_model(architecture=SMALL_NET, mean=[0], std=[1])
    steps = [{"type": "train", "epochs": 4, "precision": "float32", "layout": "contiguous"}]
    trained = library.run(steps, model=known, dataset=library.load_dataset(folder / "images"))
    torch.save(trained.model.state_dict(), folder / "best.pth")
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

    def follow(page, only=""):
        printed = []
        for line in "".join(block for block in code(page, "sh") if only in block).splitlines():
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
    printed, _ = reader("docs/quickstart.md")
    assert saved()["before"]["top1"] > 0.3, "the checkpoint's weights were read"
    assert "Latency" in printed and "Report: fast/report.html" in printed
    assert onnxruntime.InferenceSession("fast/model.onnx").get_inputs()[0].shape[1:] == [1, 28, 28]
    exec(compress, names)
    assert Path("fast-too/report.html").is_file()

    names["model"].save("model.onnx")
    assert "fast/model.onnx" in reader("docs/devices.md")[0]


def test_the_readmes_example(reader):
    shutil.move("best.pth", "resnet56.th")
    shutil.make_archive("cifar10", "zip", "images")
    exec(*code("README.md", "python"), {})
    assert saved("small")["after"]["macs"] <= saved("small")["before"]["macs"] / 2


def test_the_guide_to_the_search(reader):
    model, data = library.load_model("net.pt2"), library.load_dataset("images")
    exec("".join(code("docs/compress.md", "python")), names := {"secateur": library} | locals())
    first, again, better = (names[name] for name in ("result", "again", "better"))
    assert again.after.macs == first.after.macs and list(Path().glob("fast*.onnx"))
    assert len(better.steps[0].log.trials) >= len(first.steps[0].log.trials)


def test_the_guide_to_onnx(reader, sample):
    export(sample[1].eval(), torch.zeros(1, 1, 28, 28), Path("model.onnx"))
    reader("docs/onnx.md")
    assert saved()["before"]["top1"] > 0.4 and saved()["after"]["macs"] < saved()["before"]["macs"]


def test_the_guide_to_hugging_face(reader):
    """tests/native loads such a folder by the guide's second example."""
    source = texts.save_embedder(Path("my-embedder"))
    Path("texts.txt").write_text("\n".join(text for text, _ in texts.reviews(60, 0)))
    exec(code("docs/huggingface.md", "python")[0], {"secateur": library})
    assert type(source).from_pretrained("small-embedder").num_parameters() < source.num_parameters()


def test_the_guide_to_text(reader):
    texts.save(texts.encoder(), "my-finetuned-folder")
    rows = (f'"{text}"' for text, _ in texts.reviews(60, 0))
    Path("reviews.csv").write_text("\n".join(["text", *rows]))
    reader("docs/text.md")
    assert Path("small/tokenizer.json").is_file() and Path("small/model.onnx").is_file()


def test_the_guide_to_retrieval(reader):
    texts.save_embedder(Path("intfloat/e5-small-v2"))
    (folder := Path("my-beir-folder/qrels")).mkdir(parents=True)
    passages = [text for text, _ in texts.reviews(40, 0)]
    for name, found in {"corpus": passages, "queries": [f"{p} ." for p in passages]}.items():
        rows = ({"_id": str(n), "text": text} for n, text in enumerate(found))
        (folder.parent / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    judgements = ["query-id\tcorpus-id\tscore", *(f"{n}\t{n}\t1" for n in range(40))]
    (folder / "test.tsv").write_text("\n".join(judgements))
    reader("docs/retrieval.md")
    assert saved()["after"]["metric"] == "ndcg"


def test_the_guide_to_spans(reader):
    tags = dict(enumerate(["O", "B-MOOD", "I-MOOD"]))
    tagger = texts.encoder(kind=transformers.AutoModelForTokenClassification, id2label=tags)
    texts.save(tagger, "dslim/bert-base-NER")
    extractor = texts.encoder(kind=transformers.AutoModelForQuestionAnswering)
    texts.save(extractor, "distilbert/distilbert-base-cased-distilled-squad")
    sentences = [text for text, _ in texts.reviews(60, 0)]
    Path("my-conll-folder").mkdir()  # with no labels, since these weights are at chance
    Path("my-conll-folder/texts.txt").write_text("\n".join(sentences))
    questions = [{"question": "the film", "context": text} for text in sentences]
    Path("questions.json").write_text(json.dumps(questions))
    reader("docs/spans.md")
    assert "entity_f1" in saved()["after"]["metrics"]
    assert "answer_f1" in saved("secateur-out-2")["after"]["metrics"]


def test_the_guide_to_detection(reader):
    detector = detectors.yolov8(Kit(narrow=False)).eval()
    export(detector, torch.zeros(1, 3, 32, 32), Path("yolo.onnx"))
    scenes.yolo(Path("scenes"))
    reader("docs/vision.md", only="yolo.onnx")
    assert saved()["after"]["metric"] == "ap"


@pytest.mark.parametrize(
    ("file", "folders", "metric"),
    [
        ("segmenter.pt2", ("streets/images", "streets/masks"), "miou"),
        ("upscaler.pt2", ("pairs/train/lr", "pairs/train/hr"), "psnr"),
        ("backbone.pt2", (), "neighbours"),
    ],
)
def test_the_guide_to_other_vision_tasks(reader, file, folders, metric):
    """The targets are the net's own answers, so that it has some skill."""
    torch.manual_seed(0)
    pixels = torch.rand(40, 1, 8, 8).mul(255).byte()
    net = nn.Sequential(nn.Conv2d(1, 32, 1), nn.BatchNorm2d(32, momentum=1), nn.ReLU())
    heads = {
        "miou": [nn.Conv2d(32, 3, 1), nn.BatchNorm2d(3, momentum=1)],
        "psnr": [nn.Conv2d(32, 1, 1), nn.Upsample(16, mode="bilinear"), nn.Sigmoid()],
        "neighbours": [nn.Flatten(), nn.Linear(32 * 64, 16)],
    }
    net.extend(heads[metric])
    if metric == "psnr":  # a target has to look like its input
        for layer in (net[0], net[3]):
            layer.weight.data.abs_()
    net(pixels / 255)
    outputs = net.eval()(pixels / 255)
    library.capture(net, pixels[:2] / 255).save(file)
    targets = outputs.argmax(1) if metric == "miou" else 255 * outputs[:, 0]
    for folder, images in zip(folders, (pixels[:, 0], targets), strict=False):
        Path(folder).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(np.asarray(image.byte())).save(f"{folder}/{number}.png")
    reader("docs/vision.md", only=file)
    assert saved()["after"]["metric"] == metric


def test_the_guide_to_condensation(reader):
    sooner = '2, "method": "random", "evaluation": {"epochs": 1, "seeds": 1}}'
    (block,) = code("docs/condensation.md", "python")
    exec(block.replace("10}", sooner), {"secateur": library})
    assert sum(library.load_dataset("small.zip").summary.splits.values()) == 20


def test_the_page_on_ones_own_code(reader):
    case = problem("multilabel")
    x, y = case.arrays["x_train"], case.net(case.arrays["x_train"]).argmax(1)
    loaders = [DataLoader(TensorDataset(x[half::2], y[half::2]), 32) for half in (0, 1)]
    names = dict(zip(["train_loader", "test_loader"], loaders, strict=True))
    names |= {"net": case.net, "torch": torch, "secateur": library}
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
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / name if name else page).exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert not [p.name for p in PAGES[1:] if f"{p.name})" not in PAGES[0].read_text()]


def test_the_reference_of_steps_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_steps.py")
    current = generator["PAGE"].read_text("utf-8") == generator["generate"]()
    assert current, "run `python docs/generate_steps.py`"
