import unicodedata
from collections import Counter

import pytest

from secateur.data.loading import load_dataset
from secateur.spec.errors import InvalidDatasetError, InvalidRequestError
from tests.data.saving import PETS, PETS_SEEN, feed_of, flat, folder, seen, tarred, zipped

SAVED_AS = {
    "wrapped": lambda split, label, name: f"downloads/pets v2/{split}/{label}/{name}",
    "wrapped in a split's name": lambda split, label, name: f"test/{split}/{label}/{name}",
    "subfolders": lambda split, label, name: f"{split}/{label}/day {name[0]}/x/{name}",
    "long names": lambda split, label, name: f"{split.upper()}ing/{label}/{name}",
    "prefixed and repeated": lambda split, label, name: f"seg_{split}/seg_{split}/{label}/{name}",
    "sets": lambda split, label, name: f"{split}_set/images/{label}/{name}",
    "Windows": lambda split, label, name: f"pets\\{split}\\{label}\\{name.upper()}",
    "dotted": lambda split, label, name: f"./{split}/{label}/{name}",
    "not ASCII": lambda split, label, name: f"données/{split}/{label}/写真 {name}",
    "splits inside classes": lambda split, label, name: f"{label}/{split}/{name}",
}


@pytest.mark.parametrize("pack", [folder, zipped, tarred])
@pytest.mark.parametrize("saved", SAVED_AS)
def test_the_same_dataset_however_it_is_saved(tmp_path, pack, saved):
    files = {SAVED_AS[saved](*name.split("/")): data for name, data in PETS.items()}
    assert seen(load_dataset(pack(tmp_path, files))) == PETS_SEEN


@pytest.mark.parametrize("spelling", ["val", "Valid", "VALIDATION", "dev", "val2017"])
def test_spellings_of_the_validation_split(tmp_path, spelling):
    files = {name.replace("test", spelling): data for name, data in PETS.items()}
    assert load_dataset(zipped(tmp_path, files)).summary.splits == {"train": 4, "val": 2}


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "car", "train"),
        ("bullet train", "cat", "dog", "owl", "test tube"),
        ("with_mask", "without_mask"),
        ("face", "mask"),
        ("A", "a"),
    ],
)
def test_classes_that_look_like_something_else(tmp_path, classes):
    files = {f"{name}/{i}.png": flat(i) for name in classes for i in range(3)}
    assert load_dataset(zipped(tmp_path, files)).summary.classes == classes


@pytest.mark.parametrize("pack", [folder, zipped])
def test_clutter_is_counted_and_never_a_class(tmp_path, pack):
    clutter = {
        "__MACOSX/train/cat/._0.png": b"\0",
        "train/cat/._0.png": b"\0",
        "train/.DS_Store": b"\0",
        "train/dog/Thumbs.db": b"\0",
        "train/.ipynb_checkpoints/0-checkpoint.png": flat(0),
        "README.md": b"Pets",
        "train/notes/todo.txt": b"More pets",
        "preview.png": flat(0),
    }
    dataset = load_dataset(pack(tmp_path, PETS | clutter))
    assert seen(dataset) == PETS_SEEN
    assert dataset.summary.classes == ("cat", "dog")
    assert dataset.summary.skipped == {
        "hidden or system files": 5,
        "other files": 2,
        "images outside the dataset's folders": 1,
    }


def test_one_map_of_classes_serves_all_splits(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Élan")
    names = ["train/ant", "train/Dog", "train/élan", "val/dog", f"val/{decomposed}", "test/DOG"]
    dataset = load_dataset(zipped(tmp_path, {f"{n}/0.png": flat(i) for i, n in enumerate(names)}))
    assert dataset.summary.classes == ("Dog", "ant", "élan")
    assert dataset.summary.class_counts == {"train": (1, 1, 1), "val": (1, 0, 1), "test": (1, 0, 0)}


@pytest.fixture
def unsplit(tmp_path):
    labels = ["a"] * 70 + ["b"] * 25 + ["c"] * 5
    return zipped(tmp_path, {f"{label}/{i}.png": flat(i) for i, label in enumerate(labels)})


def test_no_splits_gives_a_seeded_balanced_holdout_and_says_so(unsplit):
    dataset = load_dataset(unsplit)
    found = seen(dataset)
    assert Counter(found["test"].values()) == {"a": 14, "b": 5, "c": 1}
    assert sorted([*found["train"], *found["test"]]) == list(range(100))
    assert "holdout of 20 of the 100" in dataset.summary.notes[0]
    assert seen(load_dataset(unsplit)) == found != seen(load_dataset(unsplit, seed=1))


def test_the_holdout_can_be_random_or_everything(unsplit):
    summaries = [load_dataset(unsplit, balanced=False, seed=seed).summary for seed in range(4)]
    assert len({summary.class_counts["test"] for summary in summaries}) > 1
    assert load_dataset(unsplit, test_share=1).summary.splits == {"test": 100}


def test_a_test_folder_without_labels_is_never_the_report(tmp_path):
    files = {name.replace("test/cat/", "test/c").replace("test/dog/", "test/d"): data
             for name, data in PETS.items()}  # fmt: skip
    feed = feed_of(load_dataset(zipped(tmp_path, files)))
    assert (feed.report.name, feed.report.labelled, len(feed.report)) == ("val", True, 2)
    assert not feed.split("test").labelled


def test_a_folder_beside_train_is_not_a_class(tmp_path):
    files = {name.replace("test/", "extra/"): data for name, data in PETS.items()}
    summary = load_dataset(zipped(tmp_path, files)).summary
    assert summary.classes == ("cat", "dog")
    assert "'extra'" in summary.notes[0]


def test_unlabelled_images(tmp_path):
    dataset = load_dataset(zipped(tmp_path, {f"photos/{i}.png": flat(i) for i in range(10)}))
    assert (dataset.summary.task, dataset.summary.splits) == (None, {"train": 8, "test": 2})
    stripped = load_dataset(folder(tmp_path, PETS), layout="unlabelled")
    assert seen(stripped) == {split: dict.fromkeys(found) for split, found in PETS_SEEN.items()}


def test_the_summary_has_the_mean_and_deviation(tmp_path):
    files = {"train/a/0.png": flat(51), "train/b/0.png": flat(153), "test/a/0.png": flat(255)}
    summary = load_dataset(zipped(tmp_path, files)).summary
    assert summary.mean == pytest.approx([0.4] * 3)
    assert summary.std == pytest.approx([0.2] * 3)
    assert (summary.shape, summary.layout) == ((3, 8, 8), "folders")


def test_options_that_do_not_fit(tmp_path):
    path = zipped(tmp_path, PETS)
    with pytest.raises(InvalidDatasetError, match="not in the layout 'masks'"):
        load_dataset(path, layout="masks")
    with pytest.raises(InvalidDatasetError, match="'dog' are not among"):
        load_dataset(path, classes=["cat", "owl"])
    with pytest.raises(InvalidRequestError, match="did you mean 'ignore_label'"):
        load_dataset(path, ignore_index=1)
    with pytest.raises(InvalidRequestError, match="either"):
        load_dataset()


def test_real_class_folders(shared):
    dataset = load_dataset(shared / "data/imagenette.zip")
    assert dataset.summary.splits == {"train": 1500, "val": 1000}
    assert (len(dataset.summary.classes), dataset.summary.shape) == (10, (3, 224, 224))
