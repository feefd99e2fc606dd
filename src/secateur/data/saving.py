"""Writing a dataset's images: as arrays, as class folders in a zip, or as one picture."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from secateur.data.image_shape import ImageShape, as_float
from secateur.data.samples import Array, Ints, Samples
from secateur.spec.base import suggest
from secateur.spec.class_names import are_numbers
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError

_DELIVERED = "dataset.zip", "dataset.npz", "grid.png"
_CHUNK = 256
_GRID_PIXELS = 4096  # the picture's longest side; it shows the classes and images that fit
_GAP = 2


class SavableDataset(Protocol):
    """What the writers need of a `Dataset`."""

    @property
    def splits(self) -> Mapping[str, Samples]: ...

    @property
    def summary(self) -> DatasetSummary: ...


def save(dataset: SavableDataset, path: Path, split: str) -> Path:
    """Write one split. The file appears whole or not at all."""
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise InvalidRequestError(f"path: {path.name!r} must end in .zip, .npz or .png")
    if split not in dataset.splits:
        raise InvalidRequestError(f"split: there is no {split!r}; {suggest(split, dataset.splits)}")
    samples = dataset.splits[split]
    if samples.labels is None or samples.shape is None or not is_pictures(samples):
        raise InvalidRequestError(
            "only grey or RGB images of one size, each with a class, can be saved; "
            "other datasets are best kept in the files that they came from"
        )
    try:
        with TemporaryDirectory(dir=path.parent) as folder:
            write(dataset, draft := Path(folder, "draft"), split)
            return draft.replace(path)
    except OSError as error:
        raise InvalidRequestError(f"path: {path} cannot be written ({error.strerror})") from None


def deliver_dataset(dataset: SavableDataset, folder: Path) -> dict[str, Path]:
    """The training images in every form, by file name."""
    folder.mkdir(parents=True, exist_ok=True)
    return {name: save(dataset, folder / name, "train") for name in _DELIVERED}


def write_splits(dataset: SavableDataset, path: Path, size: tuple[int, int]) -> None:
    """Every split in one .npz: the training images as they are, and the others at `size`."""
    own = _own_shape(dataset.splits["train"])
    shapes = dict.fromkeys(dataset.splits, ImageShape(own.channels, *size, crop=1.0))
    _write_npz(dataset, path, shapes | {"train": own})


def is_pictures(samples: Samples) -> bool:
    """Whether these are images that 8-bit pixels can stand for."""
    plain = samples.shape is None or samples.shape[0] in (1, 3)
    return samples.are_images and plain and not samples.normalized


def _write_arrays(dataset: SavableDataset, path: Path, split: str) -> None:
    _write_npz(dataset, path, {split: _own_shape(dataset.splits[split])})


def _write_npz(dataset: SavableDataset, path: Path, shapes: Mapping[str, ImageShape]) -> None:
    """`x_SPLIT` (N, C, H, W), `y_SPLIT` (N,) and `classes`, which `load_dataset` reads."""
    classes = dataset.summary.classes
    # A class that is called by a number keeps it as its label.
    labels = np.array([*map(int, classes)]) if are_numbers(classes) else np.arange(len(classes))
    arrays: dict[str, Any] = {"classes": np.array(classes)}
    for split, shape in shapes.items():
        samples = dataset.splits[split]
        arrays[f"x_{split}"] = _read(samples, np.arange(len(samples)), shape)
        arrays[f"y_{split}"] = labels[samples.labels]
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _write_folders(dataset: SavableDataset, path: Path, split: str) -> None:
    samples = dataset.splits[split]
    with zipfile.ZipFile(path, "w") as archive:
        for label, folder in enumerate(_folder_names(dataset.summary.classes)):
            for number, index in enumerate(np.flatnonzero(samples.labels == label)):
                _picture(_read(samples, np.array([index]))[0]).save(file := io.BytesIO(), "PNG")
                entry = zipfile.ZipInfo(f"{split}/{folder}/{number:05}.png")  # with no date
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, file.getvalue())


def _write_grid(dataset: SavableDataset, path: Path, split: str) -> None:
    """A row for each class."""
    samples = dataset.splits[split]
    assert samples.shape is not None and samples.labels is not None
    height, width = (side + _GAP for side in samples.shape[1:])
    labels = np.unique(samples.labels)[: _GRID_PIXELS // height or 1]
    rows = [np.flatnonzero(samples.labels == n)[: _GRID_PIXELS // width or 1] for n in labels]
    grid = Image.new("RGB", (width * max(map(len, rows)) + _GAP, height * len(rows) + _GAP))
    for row, members in enumerate(rows):
        for column, image in enumerate(_read(samples, members)):
            grid.paste(_picture(image), (_GAP + column * width, _GAP + row * height))
    grid.save(path, "PNG")


def _read(samples: Samples, indices: Ints, shape: ImageShape | None = None) -> Array:
    """(N, C, H, W) in 8 bits, by default at their own size."""
    parts = (indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK))
    images = (as_float(samples.read(part, shape or _own_shape(samples))[0]) for part in parts)
    return torch.cat([part.mul(255).round().clamp(0, 255).byte() for part in images]).numpy()


def _own_shape(samples: Samples) -> ImageShape:
    assert samples.shape is not None
    channels, height, width = samples.shape
    return ImageShape(channels, height, width)


def _picture(image: Array) -> Image.Image:
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def _folder_names(classes: Iterable[str]) -> list[str]:
    """Distinct folder names for the classes, without path separators or a leading dot."""
    names: dict[str, None] = {}
    for name in classes:
        safe = re.sub(r"[/\\:\x00-\x1f]|^\.|^$", "_", name)
        while safe in names:
            safe += "_"
        names[safe] = None
    return list(names)


_WRITERS: dict[str, Callable[[SavableDataset, Path, str], None]] = {
    ".zip": _write_folders,
    ".npz": _write_arrays,
    ".png": _write_grid,
}
