import threading
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from secateur.data import samples
from secateur.data.feed import Feed
from secateur.data.image_shape import convert
from secateur.data.loading import load_dataset
from secateur.spec.datasets import Augmentation
from secateur.spec.errors import InvalidRequestError
from tests.data.saving import (
    PETS,
    PETS_SEEN,
    as_bytes,
    card,
    encode,
    feed_of,
    flat,
    folder,
    levels,
    noise,
    seen,
    unpack,
    whole,
    zipped,
)

EVERYTHING = Augmentation(flip=True, shift=0.2, area=0.5, color=0.3)


def numbered(**sizes):
    """Vectors that hold their own number, which no two splits share."""
    arrays, start = {}, 0
    for split, size in sizes.items():
        arrays[f"x_{split}"] = np.arange(start, start + size)[:, None]
        arrays[f"y_{split}"] = np.arange(size) % 2
        start += size
    return load_dataset(arrays)


def members(split):
    return set(whole(split).main_input.flatten().long().tolist())


@pytest.mark.parametrize(
    ("sizes", "names", "counts"),
    [
        ({"train": 50, "val": 9, "test": 7}, ["train", "val", "test"], [50, 9, 7]),
        ({"train": 50, "val": 9}, ["train", "holdout", "val"], [45, 5, 9]),
        ({"train": 2000, "test": 7}, ["train", "holdout", "test"], [1920, 80, 7]),
        ({"train": 50_000, "test": 7}, ["train", "holdout", "test"], [49_000, 1000, 7]),
        ({"train": 100}, ["train", "holdout", "test"], [72, 8, 20]),
    ],
)
def test_the_three_roles_share_no_sample(sizes, names, counts):
    feed = feed_of(numbered(**sizes), (1,))
    roles = feed.train, feed.holdout, feed.report
    assert ([split.name for split in roles], [len(split) for split in roles]) == (names, counts)
    assert set().union(*map(members, roles)) == set(range(sum(sizes.values())))


def test_the_jobs_seed_moves_the_holdout_but_never_the_report():
    dataset = numbered(train=200)
    first, second = (Feed(dataset, card(2, (1,)), seed) for seed in (0, 1))
    assert members(first.report) == members(second.report)
    assert members(first.holdout) != members(second.holdout)
    assert first.holdout.class_counts().tolist() == [8, 8]


def test_a_dataset_for_scoring_alone_cannot_be_trained_on():
    feed = feed_of(numbered(test=5), (1,))
    assert not feed.trainable
    assert feed.split("Testing") is feed.report
    with pytest.raises(InvalidRequestError, match="add a 'train' split"):
        _ = feed.train
    with pytest.raises(InvalidRequestError, match="no split 'val'"):
        feed.split("val")


def test_subsets_are_seeded_and_passes_are_shuffled_and_complete():
    split = feed_of(numbered(test=50), (1,)).report
    assert members(split.subset(9, 1)) == members(split.subset(9, 1)) != members(split.subset(9, 2))
    order = torch.cat([batch.main_input for batch in split.batches(8, seed=3)]).flatten().tolist()
    assert order != sorted(order) == list(range(50))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {f"test/{i % 2}/{i}.png": encode(noise(20, 16 + i, 3, seed=i)) for i in range(11)}
    return load_dataset(zipped(tmp_path_factory.mktemp("photos"), files))


@settings(max_examples=20)
@given(st.sampled_from([8, 100]), st.integers(0, 2**32 - 1), st.integers(2, 5), st.integers(0, 2))
def test_a_batch_is_the_same_after_resuming_and_across_ranks(photos, size, seed, world, start):
    split = feed_of(photos, (3, size, size)).report
    options = {"seed": seed, "augment": EVERYTHING}
    expected = list(split.batches(4, **options))[start:]
    for rank in range(world):
        shards = split.batches(4, start=start, shard=(rank, world), **options)
        for shard, batch in zip(shards, expected, strict=True):
            torch.testing.assert_close(shard.main_input, batch.main_input[rank::world])
            assert torch.equal(shard.labels, batch.labels[rank::world])


def test_large_images_stream_through_workers_that_change_nothing(tmp_path, monkeypatch):
    path = zipped(tmp_path, {f"test/{i}.png": encode(noise(9, 9, 3, seed=i)) for i in range(40)})
    batches, threads, decode = [], [], samples.decode
    monkeypatch.setattr(
        samples, "decode", lambda *a: threads.append(threading.current_thread()) or decode(*a)
    )
    for workers in ("0", "2"):
        monkeypatch.setenv("SECATEUR_LOADER_WORKERS", workers)
        split = feed_of(load_dataset(path), (3, 100, 100)).report
        threads.clear()
        batches.append(next(split.batches(2, seed=1, augment=True)).main_input)
        assert {thread is threading.main_thread() for thread in threads} == {workers == "0"}
        assert len(threads) <= 2 * (int(workers) + 1)
    assert torch.equal(*batches)


def test_small_images_are_decoded_once_even_across_openings(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
    assert seen(load_dataset(zipped(tmp_path, PETS))) == PETS_SEEN
    monkeypatch.delattr("PIL.Image.open")
    assert seen(load_dataset((tmp_path / "upload").rename(tmp_path / "copy"))) == PETS_SEEN


@pytest.mark.parametrize("pack", [folder, zipped])
def test_the_cache_survives_damage_and_notices_changed_files(tmp_path, monkeypatch, pack):
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
    seen(load_dataset(pack(tmp_path, PETS)))
    changed = pack(tmp_path, PETS | {"test/cat/0.png": flat(99)})
    assert levels(whole(feed_of(load_dataset(changed)).report).main_input) == [99, 22]
    for path in (tmp_path / "cache").rglob("*.rows"):
        path.write_bytes(b"\1" + path.read_bytes()[1:-5])
    assert levels(whole(feed_of(load_dataset(changed)).report).main_input) == [99, 22]


def test_the_cache_keeps_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SECATEUR_CACHE_BYTES", "1")
    for level in range(3):
        seen(load_dataset(zipped(tmp_path, PETS | {"test/cat/0.png": flat(level)})))
    assert len(list((tmp_path / "cache").rglob("*.rows"))) <= 1  # The one in use may stay.


def augmented(classes, augment, image):
    arrays = {"x_test": image.expand(64, -1, -1, -1), "y_test": np.arange(64) % 2}
    dataset = load_dataset(arrays, classes=classes)
    return whole(feed_of(dataset, tuple(image.shape)).report, seed=0, augment=augment).main_input


@pytest.mark.parametrize(
    ("classes", "augment", "flips"),
    [
        (["cat", "dog"], True, True),
        (["0", "1"], True, False),
        (["b", "d"], True, False),
        (["six", "nine"], True, False),
        (["stop", "turn_left"], True, False),
        (["0", "1"], Augmentation(flip=True), True),
        (["cat", "dog"], Augmentation(flip=False), False),
    ],
)
def test_flips_suit_the_classes_unless_stated(classes, augment, flips):
    middle = augmented(classes, augment, torch.linspace(0.1, 1, 16).expand(3, 16, 16))[:, 0, 8]
    share = (middle[:, 7] > middle[:, 8]).float().mean()
    assert 0.3 < share < 0.7 if flips else share == 0


def test_small_images_are_padded_and_cropped():
    image = torch.from_numpy(noise(3, 16, 16)) / 255
    padded = F.pad(image, (2, 2, 2, 2))
    crops = [padded[:, y : y + 16, x : x + 16] for y in range(5) for x in range(5)]
    found = [
        [torch.equal(crop, result) for crop in crops].index(True)
        for result in augmented(["0", "1"], True, image)
    ]
    assert {place // 5 for place in found} == {place % 5 for place in found} == set(range(5))


def test_photographs_get_a_random_resized_crop(tmp_path):
    # Red and green hold each pixel's own position, so the corners of a crop tell its area.
    photo = np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
    files = {f"test/{name}/{i}.png": encode(photo) for name in ("cat", "dog") for i in range(16)}
    split = feed_of(load_dataset(zipped(tmp_path, files)), (3, 128, 128)).report
    images = whole(split, seed=0, augment=True).main_input
    tall, wide = (images[:, :2, -1, -1] - images[:, :2, 0, 0]).abs().T
    assert 0.33 < (tall * wide).min() < 0.5 < 0.8 < (tall * wide).max()
    assert 0.73 < (tall / wide).min() < 0.9 < 1.1 < (tall / wide).max() < 1.36


def test_random_weights_take_the_datas_normalisation_and_names():
    dataset = load_dataset({"x_test": noise(50, 8, 8, 3) // 2, "y_test": ["a", "b"] * 25})
    feed = feed_of(dataset, weights="random")
    std, mean = torch.std_mean(whole(feed.report).main_input, dim=(0, 2, 3))
    assert [*mean, *std] == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-3)
    assert feed.card.classes == ("a", "b")
    assert feed_of(dataset, weights="given").card.mean is None


@pytest.mark.parametrize("size", [(3, 8, 8), (1, 8, 8), (3, 16, 16), (192,)])
def test_a_teacher_sees_what_its_own_feed_would_give(size):
    dataset = load_dataset({"x_test": noise(4, 8, 8, 3)})
    student = feed_of(dataset, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    teacher = feed_of(dataset, size, mean=(0.1,), std=(0.5,))
    converted = convert(whole(student.report).main_input, student.card, teacher.card)
    torch.testing.assert_close(converted, whole(teacher.report).main_input)


def test_cifar10_reaches_a_model_exactly_as_its_files_have_it(shared):
    path = shared / "data/cifar10.zip"
    feed = feed_of(load_dataset(path), (3, 32, 32))
    assert [len(split) for split in (feed.train, feed.holdout, feed.report)] == [19200, 800, 10000]
    images, labels = unpack(next(feed.report.batches(100, start=99)))
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.startswith("test/truck/"))
        expected = [np.asarray(Image.open(archive.open(name))) for name in names[-100:]]
    np.testing.assert_array_equal(as_bytes(images), expected)
    assert labels.tolist() == [9] * 100
