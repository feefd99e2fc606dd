"""Labels other than one class in users' files, preprocessing, and the code that repeats it."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import secateur
from secateur.data.feed import Feed
from secateur.report.usage import usages
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.models import Card


def table(folder, header, rows, encoding="utf-8"):
    for number in range(len(rows)):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(folder / f"{number}.png")
    lines = [header, *(f"{number}.png;{row}" for number, row in enumerate(rows))]
    (folder / "labels.csv").write_bytes("\r\n".join(lines).encode(encoding))
    return folder


def targets(dataset):
    samples = dataset.splits["test"]
    return (samples.labels if samples.targets is None else samples.targets).tolist()


FLAGS = [[1, 0], [1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("header", "rows", "options", "task", "classes", "expected"),
    [
        ("file;Sea;Sky", ["1;0", "1;1", "0;1", "0;0"], {}, "multilabel", ("Sea", "Sky"), FLAGS),
        ("file;tags", ["sea", "sea sky", "sky", ""], {}, "multilabel", ("sea", "sky"), FLAGS),
        ("file;label", ["sea", "sea|sky", "sky", ""], {}, "multilabel", ("sea", "sky"), FLAGS),
        ("file;late;early", ["1;0", "0;1"], {}, "classification", ("late", "early"), [0, 1]),
        (
            "file;label",
            ["sea lion", "sea otter"],
            {},
            "classification",
            ("sea lion", "sea otter"),
            [0, 1],
        ),
        ("file;age", ["1,5", "-2", "3.25"], {}, "regression", (), [[1.5], [-2], [3.25]]),
        (
            "file;x;y;z",
            ["1;2;3", "4;5;6"],
            {"label_column": ["z", "x"]},
            "regression",
            (),
            [[3, 1], [6, 4]],
        ),
        (
            "file;label",
            ["NA", "EU"],
            {"classes": ["EU", "NA"]},
            "classification",
            ("EU", "NA"),
            [1, 0],
        ),
    ],
)
def test_label_columns(tmp_path, header, rows, options, task, classes, expected):
    dataset = secateur.load_dataset(table(tmp_path, header, rows), test_share=1, **options)
    assert (dataset.summary.task, dataset.summary.classes, targets(dataset)) == (
        task,
        classes,
        expected,
    )


def test_a_label_taken_for_none_is_noted_and_a_word_among_numbers_refused(tmp_path):
    notes = secateur.load_dataset(table(tmp_path, "file;label", ["NA", "EU", "EU"])).summary.notes
    assert "'NA' is taken for no label" in notes[0]
    with pytest.raises(InvalidDatasetError, match="line 4 has 'tall' where a number is due"):
        secateur.load_dataset(table(tmp_path, "file;height", ["1.5", "1.7", "tall"]))


@pytest.mark.parametrize(
    ("encoding", "stated", "names"),
    [
        ("cp1251", None, ("кошка", "собака")),
        ("cp1252", None, ("café", "thé")),
        ("utf-8", None, ("dog", "猫")),
        ("shift_jis", "shift_jis", ("いぬ", "ねこ")),
    ],
)
def test_encodings(tmp_path, encoding, stated, names):
    folder = table(tmp_path, "file;label", names * 20, encoding)
    summary = secateur.load_dataset(folder, encoding=stated).summary
    assert summary.classes == names
    assert any(f"read as {encoding}" in note for note in summary.notes) == encoding.startswith("cp")


def photo(seed, size=(48, 32)):
    blocks = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.BICUBIC)


def test_paired_folders_score_an_upscaler(tmp_path):
    errors = []
    for side in ("lr", "hr"):
        (tmp_path / "test" / side).mkdir(parents=True)
    for seed in range(4):
        (large := photo(seed)).save(tmp_path / f"test/hr/{seed}.png")
        (small := large.resize((24, 16))).save(tmp_path / f"test/lr/{seed}x2.png")
        errors.append((np.asarray(small).repeat(2, 0).repeat(2, 1) - np.asarray(large, float)) ** 2)
    model = secateur.capture(nn.Upsample(scale_factor=2), torch.zeros(1, 3, 16, 24))
    after = secateur.run(
        [{"type": "evaluate"}], model=model, dataset=secateur.load_dataset(tmp_path)
    ).after
    assert (after.metric, after.score) == (
        "psnr",
        pytest.approx(10 * np.log10(255**2 / np.mean(errors))),
    )


def test_ten_classes_of_one_image_keep_most_for_training():
    dataset = secateur.load_dataset({"x": np.ones((10, 3)), "y": np.arange(10)})
    assert dataset.summary.splits == {"train": 8, "test": 2}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop": 0.8, "interpolation": "bicubic", "mean": (0.1, 0.5, 0.9), "std": (0.2, 0.3, 0.4)},
        {"resize": "stretch", "channel_order": "bgr", "mean": (0.1, 0.5, 0.9), "std": (1, 1, 1)},
        {"resize": "stretch", "crop": 0.8},
        {"resize": "letterbox"},
        {"resize": "letterbox", "crop": 1.25},
    ],
    ids=str,
)
def test_the_deployment_code_prepares_a_phone_photo_as_scoring_does(tmp_path, monkeypatch, options):
    exif = Image.Exif()
    exif[274] = 6  # turned by a quarter
    photo(0, (160, 80)).save(tmp_path / "image.jpg", exif=exif, quality=100)
    card = Card(input_size=(3, 40, 40), task="classification", num_classes=2, **options)
    scored = next(Feed(secateur.load_dataset(tmp_path), card).report.batches(1)).main_input[0]
    monkeypatch.chdir(tmp_path)
    exec(usages({"model.onnx": 1}, card)[0].code.partition("session =")[0], names := {})
    assert np.abs(names["x"] - scored.numpy()).mean() < 0.02


@pytest.mark.parametrize(
    ("tail", "options", "printed"),
    [
        (nn.Identity(), {"classes": ["no", "yes"]}, "yes"),
        (nn.Sigmoid(), {}, "1"),
        (nn.Identity(), {"task": "multilabel", "classes": ["sky"]}, "['sky']"),
        (nn.Identity(), {"task": "regression"}, "[0.25]"),
    ],
)
def test_the_deployment_code_reads_the_answer(
    tmp_path, monkeypatch, capsys, tail, options, printed
):
    net = nn.Sequential(nn.Linear(3, 1), tail)
    nn.init.constant_(net[0].bias, 0.25)
    (model := secateur.capture(net, torch.zeros(2, 3), **options)).save(tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    exec(usages({"model.onnx": 1}, model.card)[0].code, {})
    assert capsys.readouterr().out.strip() == printed
