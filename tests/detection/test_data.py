"""COCO, YOLO and VOC labels give the same boxes."""

import json

import numpy as np
import pytest

import secateur
from secateur.data.boxes import DIFFICULT
from secateur.spec.class_names import match
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.models import Card
from tests.detection import scenes
from tests.detection.scenes import NAMES, write


def boxes_of(dataset, split):
    """As (class, left, top, right, bottom) in whole pixels."""
    return [
        [
            (int(kind), *np.round(np.array(corners) * ([width, height] * 2)).astype(int).tolist())
            for *corners, kind, _ in boxes
        ]
        for height, width, boxes in dataset.splits[split].targets
    ]


@pytest.mark.parametrize(
    "layout", [scenes.coco, scenes.roboflow, scenes.yolo, scenes.yolo_from_windows, scenes.voc]
)
def test_every_layout_gives_the_same_boxes(layout, tmp_path):
    dataset = secateur.load_dataset(layout(tmp_path))
    summary = dataset.summary
    assert (summary.task, list(summary.classes), summary.skipped) == ("detection", NAMES, {})
    for split in ("train", "val"):
        assert boxes_of(dataset, split) == [boxes for *_, boxes in scenes.scenes(split)]


def test_odd_boxes_are_clipped_or_skipped_and_counted(tmp_path):
    lines = ["0 0.0 0.5 0.5 0.5", "1 0.5 0.5 0 0.2", "1 1.5 0.5 0.2 0.2", "2 0,5 0,5 0,25 0,5"]
    lines += ["", "1.0\t0.25 0.25 0.75 0.25 0.5 0.75  # a polygon"]
    write(scenes.yolo(tmp_path) / "labels/val/000.txt", "\ufeff" + "\r\n".join(lines))
    dataset = secateur.load_dataset(tmp_path)
    expected = [(0, 0, 10, 16, 30), (2, 24, 10, 40, 30), (1, 16, 10, 48, 30)]
    assert boxes_of(dataset, "val")[0] == expected
    assert dataset.summary.skipped == {"boxes with no area in their image": 2}
    assert "Clipped 1 boxes to their images." in dataset.summary.notes


def test_a_split_without_labels_still_serves_for_calibration(tmp_path):
    (scenes.coco(tmp_path) / "annotations/instances_train2017.json").unlink()
    splits = secateur.load_dataset(tmp_path).splits
    assert [(len(each), each.labelled) for each in splits.values()] == [(6, False), (6, True)]


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        (scenes.yolo, "labels/val/001.txt", "\n0 32 20 8 8", r"001.txt, line 2.*pixels"),
        (scenes.yolo, "labels/val/001.txt", "3 .5 .5 .1 .1", "no class 3 among the 3 names"),
        (scenes.yolo, "labels/val/001.txt", "cat .5 .5 .1 .1", "class's number"),
        (scenes.yolo, "data.yaml", "names: [cat", "data.yaml is not valid YAML"),
        (scenes.voc, "Annotations/2007_001.xml", "<annotation><object>", "001.xml is not valid"),
        (
            scenes.roboflow,
            "valid/_annotations.coco.json",
            json.dumps(scenes.coco_json("val") | {"categories": []}),
            r"category \d+, which is not among",
        ),
        (
            scenes.roboflow,
            "valid/_annotations.coco.json",
            json.dumps(scenes.coco_json("val"))[:-300],
            "not valid COCO JSON",
        ),
    ],
)
def test_a_bad_label_is_named(layout, name, content, message, tmp_path):
    write(layout(tmp_path) / name, content)
    with pytest.raises(InvalidDatasetError, match=message):
        secateur.load_dataset(tmp_path)


def test_captions_beside_images_are_no_boxes(tmp_path):
    for name in ("cat/a", "cat/b", "dog/c", "dog/d"):
        write(tmp_path / f"{name}.png", (8, 8))
        write(tmp_path / f"{name}.txt", "1 pet on a sofa")
    assert secateur.load_dataset(tmp_path).summary.task == "classification"


@pytest.mark.parametrize(("width", "outputs"), [(80, [16, 0, 57]), (91, [18, 1, 63])])
def test_an_unnamed_coco_detector_is_matched_by_name(width, outputs):
    card = Card(input_size=(3, 8, 8), task="detection", detections="xyxy", num_classes=width)
    assert match(["dog", "Person", "sofa"], card, {}).outputs == outputs


def coco_of(root, files, names, ids=None, owners=None, box=None, size=(100, 80)):
    """A box for each name, whose left edge is ten times the name's place."""
    ids = ids or range(len(names))
    for name in files:
        write(root / name, (100, 80))
    sides = dict(zip(("width", "height"), size, strict=True))
    labels = {
        "images": [{"id": i, "file_name": n, **sides} for i, n in zip(ids, names, strict=True)],
        "annotations": [
            {"image_id": owner, "category_id": 1, "bbox": box or [10 * place, 9, 5, 20]}
            for place, owner in enumerate(owners or ids)
        ],
        "categories": [{"id": 1, "name": "cat"}],
    }
    write(root / "test.json", json.dumps(labels))
    return secateur.load_dataset(root)


CLIPS = ["a/0.png", "a/1.png", "b/0.png", "b/1.png"]


@pytest.mark.parametrize(
    ("files", "names", "owners", "lefts", "skipped"),
    [
        (CLIPS, [f"C:\\x\\{name}" for name in CLIPS[::-1]], None, [30, 20, 10, 0], {}),
        (CLIPS[:2], CLIPS[::-1], None, [30, 20], {"labelled images that are missing": 2}),
        (CLIPS[:2], ["a/0.png", "b/1.png"], None, [0], None),
        (CLIPS[:2], ["/elsewhere/0.jpg", "/elsewhere/1.jpg"], None, [0, 10], {}),
        (CLIPS[:2], CLIPS[:2], [0, 1, 7], [0, 10], {"boxes of an image id that is not listed": 1}),
        (["1.5.png", "1.6.png"], ["1.6.png", "1.5.png"], None, [10, 0], {}),
    ],
)
def test_boxes_stay_with_their_image(tmp_path, files, names, owners, lefts, skipped):
    dataset = coco_of(tmp_path, files, names, owners=owners)
    assert [box[1] for (box,) in boxes_of(dataset, "test")] == lefts
    assert dataset.summary.skipped == skipped or (skipped is None and dataset.summary.skipped)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ids": [0, 1, 0, 1]}, "image id 0 to both 'a/0.png' and 'b/0.png'"),
        ({"files": ["0.png", "1.png"]}, "fits the same image"),
        ({"names": ["0.png"]}, "fits several images"),
        ({"box": [0.1, 0.1, 0.5, 0.5]}, "shares of the image"),
        ({"box": [60, 40, 90, 70]}, "two corners"),
        ({"size": (80, 100)}, "stated sizes"),
    ],
)
def test_coco_files_with_two_readings_are_refused(tmp_path, fields, message):
    with pytest.raises(InvalidDatasetError, match=message):
        coco_of(tmp_path, **{"files": CLIPS, "names": CLIPS} | fields)


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        ((1, 9, 50, 80), (0, 8, 50, 80)),
        ((0, 8, 50, 80), (0, 8, 50, 80)),
        ((0, 0.1, 0.5, 1), (0, 8, 50, 80)),
    ],
)
def test_voc_counts_from_one_and_marks_what_is_difficult(tmp_path, corners, expected):
    sides = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
    for clip in "ab":
        write(tmp_path / clip / "JPEGImages/0.png", (100, 80))
        found = f"<name>{clip}</name><difficult>1</difficult><bndbox>{box}</bndbox>"
        write(tmp_path / clip / "xml/0.xml", f"<annotation><object>{found}</object></annotation>")
    write(tmp_path / "ImageSets/Main/val.txt", "b/JPEGImages/0.jpg\n")
    dataset = secateur.load_dataset(tmp_path)
    assert [boxes_of(dataset, s) for s in ("train", "val")] == [[[(n, *expected)]] for n in (0, 1)]
    assert dataset.splits["val"].targets[0].boxes[0, 5] == DIFFICULT
