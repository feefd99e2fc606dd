import numpy as np
import pytest
import torch
from PIL import Image

from secateur.data.feed import IGNORE, Feed
from secateur.data.loading import load_dataset
from secateur.spec.datasets import Augmentation
from secateur.spec.errors import InvalidDatasetError, MismatchError
from tests.data.saving import card, encode, feed_of, flat, noise, unpack, whole, zipped

MASK = noise(8, 8) % 3


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(noise(256 * 3).tobytes())
    return encode(image)


def save(tmp_path, mask, image="{}/images/a.png", name="{}/masks/a.png"):
    mask = mask if isinstance(mask, bytes) else encode(mask)
    files = {image: flat(0), name: mask}
    return zipped(tmp_path, {n.format(s): d for n, d in files.items() for s in ("train", "test")})


def labels_of(dataset, size=(8, 8)):
    return whole(feed_of(dataset, (3, *size)).report).labels[0].numpy()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/images/a.jpg", "{}/masks/a.png"),
        ("with labels/{}/Images/x/a.png", "with labels/{}/Labels/x/a_mask.png"),
        ("images/{}ing/a.jpg", "annotations/{}ing/a.png"),
        ("img_dir/{}/a.jpg", "ann_dir/{}/a.png"),
        ("{}/a.png", "{}annot/a.png"),
        ("{}/a.png", "{}_labels/a_L.png"),
        ("{}_images/a.png", "{}_masks/a.png"),
        ("{}/a.jpg", "{}/a_mask.png"),
    ],
)
def test_arrangements_of_images_and_masks(tmp_path, image, mask):
    dataset = load_dataset(save(tmp_path, MASK, image, mask))
    assert dataset.summary.splits == {"train": 1, "test": 1}
    np.testing.assert_array_equal(labels_of(dataset), MASK)


@pytest.mark.parametrize("size", [(8, 8), (4, 16), (128, 96)])
@pytest.mark.parametrize(
    "mask",
    [encode(MASK), palette(MASK), encode(MASK.astype(np.uint16)), encode(np.dstack([MASK] * 3))],
    ids=["grey", "palette", "16-bit", "grey as RGB"],
)
def test_encodings_give_the_same_labels_resized_by_nearest_neighbour(tmp_path, mask, size):
    rows, columns = (((np.arange(side) + 0.5) * 8 / side).astype(int) for side in size)
    labels = labels_of(load_dataset(save(tmp_path, mask)), size)
    np.testing.assert_array_equal(labels, MASK[np.ix_(rows, columns)])


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (encode(MASK, "JPEG"), {}, "is a JPEG"),
        (MASK, {"classes": ["sky", "road"]}, "has the label 2"),
        (MASK[:4], {}, "is 8x4, and its image is 8x8"),
        (MASK % 2 * 255, {}, "only 0 and 255"),
        (noise(8, 8, 3), {}, "holds colours"),
    ],
)
def test_masks_that_cannot_be_trusted_are_named(tmp_path, mask, options, message):
    with pytest.raises(InvalidDatasetError, match=rf"train/masks/a\.png .*{message}"):
        load_dataset(save(tmp_path, mask), **options)


def test_a_label_beyond_the_models_classes_is_named(tmp_path):
    with pytest.raises(MismatchError, match=r"masks/a\.png has the label 2.*ignore_label=2"):
        Feed(load_dataset(save(tmp_path, MASK)), card(2, task="segmentation"))


def test_masks_that_match_no_image_are_not_taken_for_a_class(tmp_path):
    with pytest.raises(InvalidDatasetError, match="name each mask after its image"):
        load_dataset(save(tmp_path, MASK, name="{}/masks/b.png"))


@pytest.mark.parametrize(
    ("values", "options", "labels"),
    [
        ([0, 255, 0], {"mask_values": [0, 255]}, [0, 1, 0]),
        ([0, 255, 0], {"ignore_label": 255}, [0, IGNORE, 0]),
        ([0, 1, 255], {}, [0, 1, IGNORE]),
        ([0, 1, 2], {"ignore_label": 2}, [0, 1, IGNORE]),
        ([0, 1, 2], {"ignore_label": 0}, [IGNORE, 1, 2]),
        ([0, 1, 2], {"ignore_label": 0, "mask_values": [1, 2]}, [IGNORE, 0, 1]),
        ([255, 255, 255], {"classes": ["sky", "road"]}, [IGNORE] * 3),
    ],
)
def test_what_values_mean(tmp_path, values, options, labels):
    dataset = load_dataset(save(tmp_path, np.uint8(values)[MASK]), **options)
    np.testing.assert_array_equal(labels_of(dataset), np.array(labels)[MASK])


def test_a_class_that_never_occurs_keeps_its_place(tmp_path):
    feed = Feed(load_dataset(save(tmp_path, MASK % 2 * 2)), card(4, task="segmentation"))
    ones = int((MASK == 1).sum())
    assert feed.report.class_counts().tolist() == [64 - ones, 0, ones, 0]


# Unlabelled, road, car, bicycle, caravan and person, as Cityscapes's own table numbers them.
RAW_IDS, TRAIN_IDS = np.uint8([0, 7, 26, 33, 29, 24]), np.uint8([255, 0, 13, 18, 255, 11])


@pytest.mark.parametrize(("kind", "ids"), [("labelIds", RAW_IDS), ("labelTrainIds", TRAIN_IDS)])
def test_cityscapes(tmp_path, kind, ids):
    pattern, files = noise(8, 8) % 6, {}
    for split in ("train", "val", "test"):
        frame = f"{split}/ulm/ulm_{split}_000019"
        files[f"leftImg8bit/{frame}_leftImg8bit.png"] = flat(0)
        files[f"gtFine/{frame}_gtFine_{kind}.png"] = encode(ids[pattern * (split != "test")])
        files[f"gtFine/{frame}_gtFine_color.png"] = flat(1)
    expected = np.array([IGNORE, 0, 13, 18, IGNORE, 11])[pattern]
    dataset = load_dataset(zipped(tmp_path, files))
    assert (len(dataset.summary.classes), dataset.summary.classes[13]) == (19, "car")
    assert feed_of(dataset).report.name == "val"
    np.testing.assert_array_equal(labels_of(dataset), expected)
    plain = load_dataset(save(tmp_path, ids[pattern]), layout="cityscapes")
    np.testing.assert_array_equal(labels_of(plain), expected)


@pytest.mark.parametrize("augment", [True, Augmentation(shift=0.25, area=0.3)])
@pytest.mark.parametrize(("stored", "size"), [("files", 48), ("files", 112), ("arrays", 48)])
def test_image_and_mask_are_augmented_together(tmp_path, stored, size, augment):
    masks = (noise(8, 4, 4) % 3).repeat(32, axis=1).repeat(40, axis=2)
    images = np.eye(3, dtype=np.uint8)[masks] * 255  # Each class has a colour channel of its own.
    files = {f"test/images/{i}.png": encode(image) for i, image in enumerate(images)}
    files |= {f"test/masks/{i}.png": encode(mask) for i, mask in enumerate(masks)}
    source = zipped(tmp_path, files) if stored == "files" else {"x_test": images, "y_test": masks}
    split = feed_of(load_dataset(source), (3, size, size)).report
    changed, labels = unpack(whole(split, augment=augment))
    plain = changed.amax(dim=1) > 0.9  # Away from the blur between two classes.
    assert plain.float().mean() > 0.6
    assert torch.equal(changed.argmax(dim=1)[plain], labels[plain])
    assert torch.equal(labels == IGNORE, changed.sum(dim=1) == 0)
    assert (labels != whole(split).labels).float().mean() > 0.2


def test_camvid(shared):
    summary = load_dataset(shared / "data/camvid.zip", ignore_label=11).summary
    assert summary.splits == {"train": 367, "val": 101, "test": 233}
    assert (summary.task, len(summary.classes), summary.skipped) == ("segmentation", 11, {})
