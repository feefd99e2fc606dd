import numpy as np
import pytest
from torchvision.models import ResNet18_Weights

from secateur.data.feed import Feed
from secateur.data.loading import load_dataset
from secateur.spec.classes import imagenet
from secateur.spec.errors import MismatchError
from tests.data.saving import card, flat, unpack, whole, zipped

NUMBERS = [str(number) for number in range(12)]
# Imagenette's folders, and two classes that are both called "crane".
WORDNET = {
    "n01440764": 0, "n02012849": 134, "n02102040": 217, "n02979186": 482, "n03000684": 491,
    "n03028079": 497, "n03126707": 517, "n03394916": 566, "n03417042": 569, "n03425413": 571,
    "n03445777": 574, "n03888257": 701,
}  # fmt: skip


def outputs(names, model):
    """The output that each name becomes, and the feed."""
    arrays = {"x_test": np.zeros((len(names), 3, 8, 8)), "y_test": np.array(list(names))}
    feed = Feed(load_dataset(arrays), model)
    return whole(feed.report).labels.tolist(), feed


def test_the_models_names_decide_the_order_of_numbered_folders(tmp_path):
    dataset = load_dataset(zipped(tmp_path, {f"test/{n}/0.png": flat(int(n)) for n in NUMBERS}))
    feed = Feed(dataset, card(12, classes=sorted(NUMBERS)))
    images, labels = unpack(whole(feed.report))
    assert (images[:, 0, 0, 0] * 255).round().tolist() == [0, 1, 10, 11, *range(2, 10)]
    assert (labels.tolist(), feed.notes) == (list(range(12)), ())


def test_with_no_names_numbers_go_in_numeric_order_with_a_warning():
    labels, feed = outputs(NUMBERS, card(12))
    assert labels == list(range(12))
    assert "2 before 10" in feed.notes[0]


@pytest.mark.parametrize(
    ("names", "model", "expected"),
    [
        (["dog", "cat"], card(2), [1, 0]),
        (["Sea_Lion", "cat"], card(3, classes=["sea lion", "owl", "Cat"]), [0, 2]),
        (["1", "2", "3"], card(3), [0, 1, 2]),
        (["001", "003"], card(5), [1, 3]),
        (["0", "2"], card(3, classes=["a", "b", "c"]), [0, 2]),
        (["dog", "cat"], card(2, classes=["0", "1"]), [1, 0]),
        (["dog", "cat"], card(3, class_offset=1), [2, 1]),
        (["n03028079", "n01440764"], card(2, classes=["church", "tench"]), [0, 1]),
        (["church", "tench"], card(2, classes=["n01440764", "n03028079"]), [1, 0]),
    ],
)
def test_names_find_their_outputs(names, model, expected):
    assert outputs(names, model)[0] == expected


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    "classes",
    [
        None,
        list(imagenet()),
        list(imagenet().values()),
        ResNet18_Weights.DEFAULT.meta["categories"],
    ],
    ids=["unnamed", "ids", "lemmas", "torchvision"],
)
def test_wordnet_ids_and_an_imagenet_model(classes, offset):
    labels, _ = outputs(WORDNET, card(1000 + offset, classes=classes, class_offset=offset))
    assert labels == [output + offset for output in WORDNET.values()]


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        (["cat", "dogs"], card(2, classes=["cat", "dog"]), "'dogs' .did you mean 'dog'"),
        (["cat", "dog"], card(10), "2 classes.*10 outputs.*num_classes=2"),
        (WORDNET, card(1001), "class_offset=1"),
        (NUMBERS, card(10), "label 11"),
        (["cat", "dog"], card(2, task="segmentation"), "layout='unlabelled'"),
    ],
)
def test_classes_that_do_not_belong_to_the_model(names, model, message):
    with pytest.raises(MismatchError, match=message):
        outputs(names, model)
