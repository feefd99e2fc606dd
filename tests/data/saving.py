"""Small datasets written as files, and what a model would see of them."""

import io
import tarfile
import zipfile

import numpy as np
import torch
from PIL import Image

from secateur.data.feed import Feed
from secateur.spec.models import Card


def encode(image, kind="PNG", **options):
    stream = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(stream, kind, **options)
    return stream.getvalue()


def flat(level, size=8):
    """An image that its one grey level identifies."""
    return encode(np.full((size, size, 3), level, np.uint8))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


PETS = {
    "train/cat/0.png": flat(10),
    "train/cat/1.png": flat(11),
    "train/dog/0.png": flat(20),
    "train/dog/1.png": flat(21),
    "test/cat/0.png": flat(12),
    "test/dog/0.png": flat(22),
}
PETS_SEEN = {"train": {10: "cat", 11: "cat", 20: "dog", 21: "dog"}, "test": {12: "cat", 22: "dog"}}


def folder(tmp_path, files):
    for name, data in files.items():
        path = tmp_path / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "folder"


def zipped(tmp_path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(tmp_path / "upload", "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return tmp_path / "upload"


def tarred(tmp_path, files, mode="w"):
    with tarfile.open(tmp_path / "upload", mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return tmp_path / "upload"


def card(num_classes=2, input_size=(3, 8, 8), task="classification", **fields):
    return Card(input_size=input_size, task=task, num_classes=num_classes, **fields)


def feed_of(dataset, input_size=(3, 8, 8), **fields):
    """For a model with one output for each class."""
    width, task = len(dataset.summary.classes) or 2, dataset.summary.task or "classification"
    return Feed(dataset, card(width, input_size, task, **fields), seed=0)


def whole(split, **options):
    return next(split.batches(len(split), **options))


def unpack(batch):
    return batch.main_input, batch.labels


def levels(images):
    return (images.flatten(1)[:, 0] * 255).round().long().tolist()


def as_bytes(images):
    """(N, C, H, W) pixels in 0..1 as (N, H, W, C) bytes."""
    return (images * 255).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()


def seen(dataset):
    """For each split of flat images, the class name that reaches a model with each grey level."""
    feed, found = feed_of(dataset), {}
    for name in dataset.summary.splits:
        images, labels = unpack(whole(feed.split(name)))
        names = [None] * len(images) if labels is None else [feed.card.classes[y] for y in labels]
        found[name] = dict(zip(levels(images), names, strict=True))
    return found
