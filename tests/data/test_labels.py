"""What the label cells of a table mean, and when that has two readings."""

import numpy as np
import pytest

from secateur.data.feed import Feed
from secateur.data.loading import load_dataset
from secateur.spec.class_names import match
from secateur.spec.errors import InvalidDatasetError, MismatchError
from tests.data.saving import card, flat, zipped


@pytest.fixture
def load(tmp_path):
    def load(heading, cells, delimiter="\t", **options):
        rows = [f"text{delimiter}{heading}", *(f"a {n}{delimiter}{c}" for n, c in enumerate(cells))]
        (tmp_path / "test.csv").write_text("\n".join(rows))
        return load_dataset(tmp_path / "test.csv", **options)

    return load


def labels_of(data):
    """Class names, lists of tags, or rows of numbers."""
    samples, classes = data.splits["test"], np.array(data.summary.classes)
    if samples.labels is not None:
        return classes[samples.labels].tolist()
    return [(classes[row] if len(classes) else row).tolist() for row in samples.targets]


@pytest.mark.parametrize(
    ("heading", "cells", "options", "expected"),
    [
        ("score", ["1.250", "980,5", "12.500,25"], {}, [[1250], [980.5], [12500.25]]),
        ("score", ["1,250", "0.5", "1,200,300"], {}, [[1250], [0.5], [1200300]]),
        ("score", ["1\xa0200,5", "1'200.5", "\u22122e1"], {}, [[1200.5], [1200.5], [-20]]),
        ("score", ["1.250", "5.000", "2.500"], {}, [[1.25], [5], [2.5]]),
        ("score", ["1,250", "2,500"], {"decimal": ","}, [[1.25], [2.5]]),
        ("score", ["3,5", "4", "2,5", "2", "3", "5"], {}, [[3.5], [4], [2.5], [2], [3], [5]]),
        ("label", ["12,5", "3"], {"decimal": ","}, [[12.5], [3]]),
        ("label", ["12,27", "3"], {"decimal": "."}, [["12", "27"], ["3"]]),
        ("labels", ["12,27", "3"], {}, [["12", "27"], ["3"]]),
        ("label", ["12,27", "1,2,3"], {}, [["12", "27"], ["1", "2", "3"]]),
        ("labels", ["[0, 1, 0]", "[1, 0, 1]", "[0, 0, 0]"], {}, [["1"], ["0", "2"], []]),
        ("labels", ["[0. 1.]", "[1. 1.]"], {"classes": ["a", "b"]}, [["b"], ["a", "b"]]),
        ("labels", ["0,1,0", "1,0,1"], {}, [["1"], ["0", "2"]]),
        ("label", ["[0, 1]", "[1, 0]"], {}, ["1", "0"]),
        ("label", ["[0.25, 0.75]", "[0.5, 0.5]"], {}, [[0.25, 0.75], [0.5, 0.5]]),
        ("label", ["[0]", "[0, 1]", "[]"], {}, [["0"], ["0", "1"], []]),
        ("label", ["['a b' 'c']", "['c, d', \"it's\"]"], {}, [["a b", "c"], ["c, d", "it's"]]),
        ("tags", ["sea;sky", "Sea", "sea", "sky"], {}, [["sea", "sky"], ["sea"], ["sea"], ["sky"]]),
        ("label", ["good", "Good.", "good", "bad"], {}, ["good", "good", "good", "bad"]),
        ("label", [0, 1, 2, -1], {}, ["0", "1", "2"]),
        ("label", [0, 1] * 20 + [-1], {}, ["0", "1"] * 20),
        ("label", [0, 1, -1], {"ignore_label": -1}, ["0", "1"]),
        ("label", [0, 1, -1], {}, ["0", "1", "-1"]),
        ("label", [1] * 40 + [-1], {}, ["1"] * 40 + ["-1"]),
        ("score", [0.5, 2.5, -1, 4, -1], {}, [[0.5], [2.5], [4]]),
        ("score", [0.5, -0.5, -1, -1], {}, [[0.5], [-0.5], [-1], [-1]]),
        ("a\tb", ["1\t1", "-1\t-1", "0\t1"], {}, [["a", "b"], ["b"]]),
        ("a\tb", ["1\t1", "-1\t-1", "-1\t1"], {}, [["a", "b"], [], ["b"]]),
        ("label_id", [3, 4], {}, ["3", "4"]),
    ],
)
def test_labels_with_one_reading(load, heading, cells, options, expected):
    assert labels_of(load(heading, cells, **options)) == expected


@pytest.mark.parametrize(
    ("heading", "cells", "delimiter", "message"),
    [
        ("score", ["1,250", "980"], "\t", "line 2 has '1,250'.* 1250 with .* 1.25 with"),
        ("score", ["1.250", "980"], "\t", "1.25 with decimal='.' and 1250"),
        ("score", ["1.250", "2.125"], ";", "1.25 with decimal='.' and 1250"),
        ("score", ["$1.50", "$2.25", "$3"], "\t", "no unit or currency"),
        ("label", ["12,27", "3"], "\t", "one number with decimal=',' and a list"),
        ("label", [0, 1] * 5 + [-1], ",", "ignore_label=-1 .* or classes="),
        ("a,b", ["1,0", "-1,1"], ",", "line 3 has -1 among its flags"),
        ("labels", ["[0, 0, 3]", "[2, 2]"], "\t", "no set of tags"),
    ],
)
def test_labels_with_two_readings_name_both(load, heading, cells, delimiter, message):
    with pytest.raises(InvalidDatasetError, match=message):
        load(heading, cells, delimiter)


def test_a_recurring_passage_is_no_class(load):
    assert load("story", ["It was a dark night. " * 9] * 6).summary.task is None


def test_a_label_that_is_a_known_heading_does_not_make_a_header(tmp_path):
    (tmp_path / "test.csv").write_text("who is it,question\nso it is,claim\nwhy so,question\n")
    assert labels_of(load_dataset(tmp_path / "test.csv")) == ["question", "claim", "question"]


def test_arrays_mark_missing_labels_alike():
    x = np.arange(4.0)[:, None]
    data = load_dataset({"x_val": x, "y_val": [0, -1, 2, 1], "x_test": x, "y_test": [-1] * 4})
    assert data.splits["val"].inputs[:, 0].tolist() == [0, 2, 3]
    assert (data.summary.classes, data.splits["test"].labelled) == (("0", "1", "2"), False)


def test_minus_one_beside_a_models_classes_gets_the_option():
    with pytest.raises(MismatchError, match="ignore_label=-1"):
        match(["-1", "0", "1"], card(2), {})


def test_labels_that_count_from_one(load):
    names = ("world", "sport", "science")
    assert match(["1", "2", "3"], card(3, classes=names), {}).outputs == [0, 1, 2]
    assert labels_of(load("label", [3, 1, 2], classes=names)) == ["science", "world", "sport"]
    with pytest.raises(MismatchError, match=r"count from 1.*classes=\['1', \.\.\., '3'\]"):
        match(["1", "3"], card(3, classes=names), {})
    assert match(["1", "3"], card(3, classes=("1", "2", "3")), {}).outputs == [0, 2]


def test_a_datasets_notes_and_losses_reach_its_jobs(tmp_path):
    files = {f"test/{n}.png": flat(n) for n in range(3)} | {".DS_Store": b""}
    files["labels.csv"] = "file,label\n0.png,café\n1.png,thé\n".encode("cp1252")
    *_, encoding, lost = Feed(load_dataset(zipped(tmp_path, files)), card()).notes
    assert "labels.csv was read as cp1252" in encoding
    assert lost == "Left out of the dataset: 1 images with no label."
