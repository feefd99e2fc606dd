"""The files in which MNIST, CIFAR, SVHN and Tiny ImageNet are published."""

import gzip
import hashlib
import io
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from secateur.data.dataset import Contents
from secateur.data.layouts.arrays import from_arrays
from secateur.data.partition import split_within
from secateur.data.samples import Array
from secateur.data.survey import Survey
from secateur.data.tree import check_file_size
from secateur.pickles import read_pickle
from secateur.spec.class_names import numbered
from secateur.spec.errors import InvalidDatasetError

# Fashion-MNIST's files have the names of MNIST's, and no class names. Its labels tell it apart.
_FASHION_LABELS = {"9018921c3c673c538a1fc5bad174d6f9", "15d484375f8d13e6eb1aabb0c3f46965"}
FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
    "Ankle boot",
)  # fmt: skip
_CIFAR_PIXELS = 3 * 32 * 32


def read_idx(survey: Survey) -> Contents | None:
    arrays: dict[str, Any] = {}
    for name, found in _named(survey, r"([^/]*)[-.]idx[13][-.]ubyte(\.gz)?"):
        with _parsing(name, "an IDX file"):
            data = _gunzipped(name, survey)
            if data[:3] != b"\0\0\x08":
                raise ValueError("it does not start as one")
            shape = struct.unpack_from(f">{data[3]}I", data, 4)
            arrays[found[1]] = np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)
        if hashlib.md5(data, usedforsecurity=False).hexdigest() in _FASHION_LABELS:
            arrays["classes"] = FASHION_CLASSES
    return from_arrays(arrays, survey.options, survey.remarks) if arrays else None


def _gunzipped(name: str, survey: Survey) -> bytes:
    data = survey.read(name)
    if not data.startswith(b"\x1f\x8b"):
        return data
    with gzip.open(io.BytesIO(data)) as stream:
        expanded = bytearray()
        while chunk := stream.read(2**24):
            expanded += chunk
            check_file_size(name, len(expanded), survey.tree.settings)
    return bytes(expanded)


def read_cifar(survey: Survey) -> Contents | None:
    """CIFAR-10, or CIFAR-100 with its fine labels, in the Python or the binary version."""
    batches = _named(survey, r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
    if not batches or survey.images:
        return None
    parts: dict[str, list[Array]] = defaultdict(list)
    for name, found in batches:
        with _parsing(name, "a batch of CIFAR"):
            if found[2]:  # Each row is one label, or a coarse and a fine one, then the pixels.
                width = _CIFAR_PIXELS + (1 if "batch" in found[1] else 2)
                rows = np.frombuffer(survey.read(name), np.uint8).reshape(-1, width)
                pixels, labels = rows[:, -_CIFAR_PIXELS:], rows[:, -_CIFAR_PIXELS - 1]
            else:
                batch, _ = read_pickle(io.BytesIO(survey.read(name)))
                array = batch["data"]  # Its bytes end its state, or in protocol 5 are an argument.
                raw = array.state[-1] if array.state else array.arguments[0]
                pixels = np.frombuffer(raw.encode("latin1"), np.uint8)
                labels = np.fromiter(batch.get("fine_labels") or batch["labels"], np.int64)
            split = "test" if found[1].startswith("test") else "train"
            parts[f"x_{split}"].append(pixels.reshape(-1, 3, 32, 32))
            parts[f"y_{split}"].append(labels)
    arrays = {key: np.concatenate(values) for key, values in parts.items()}
    return from_arrays(arrays | _cifar_classes(survey), survey.options, survey.remarks)


def _cifar_classes(survey: Survey) -> dict[str, Any]:
    for name, _ in _named(survey, r"(batches\.)?meta|batches\.meta\.txt|fine_label_names\.txt"):
        with _parsing(name, "CIFAR's list of classes"):
            if name.endswith(".txt"):
                return {"classes": survey.read(name).decode().split()}
            meta, _ = read_pickle(io.BytesIO(survey.read(name)))
            return {"classes": meta.get("fine_label_names") or meta["label_names"]}
    return {}


def read_svhn(survey: Survey) -> Contents | None:
    files = [
        (name, found) for name, found in _named(survey, r"(.*)\.mat") if "extra" not in found[1]
    ]
    if not files or survey.images:
        return None
    from scipy.io import loadmat

    arrays: dict[str, Any] = {"classes": numbered(10)}
    for name, found in files:
        with _parsing(name, "SVHN's cropped digits"):
            data = survey.read(name)
            _check_matlab_size(name, data, survey)
            variables = loadmat(io.BytesIO(data), variable_names=("X", "y"))
            split = split_within(found[1]) or "train"
            arrays[f"x_{split}"] = np.ascontiguousarray(variables["X"].transpose(3, 2, 0, 1))
            arrays[f"y_{split}"] = np.where(variables["y"] == 10, 0, variables["y"])
    return from_arrays(arrays, survey.options, survey.remarks)


def _check_matlab_size(name: str, data: bytes, survey: Survey) -> None:
    from scipy.io import whosmat

    for variable, shape, kind in whosmat(io.BytesIO(data)):
        if variable in ("X", "y"):  # Cells and structs, which could hide any size, have no dtype.
            size = np.prod(shape, dtype=float) * np.dtype(kind).itemsize
            check_file_size(name, int(size), survey.tree.settings)


def read_tiny_imagenet(survey: Survey) -> Contents | None:
    """Class folders to train, a list of labels for `val`, and a `test` that has none."""
    lists = _named(survey, r"val_annotations\.txt")
    root = lists[0][0].removesuffix("val/val_annotations.txt") if lists else ""
    if not any(name.startswith(f"{root}val/images/") for name in survey.images if lists):
        return None
    rows = (line.split() for line in survey.read(lists[0][0]).decode(errors="replace").splitlines())
    labels = {f"val/images/{row[0]}": row[1] for row in rows if len(row) > 1}
    splits: dict[str, dict[int, str | None]] = defaultdict(dict)
    for name, file in survey.images.items():
        path = name.removeprefix(root)
        match path.split("/"):
            case ["train", label, _, *_]:
                splits["train"][file] = label
            case [("val" | "test") as split, *_]:
                splits[split][file] = labels.get(path)
            case _:
                survey.remarks.skip("images outside the dataset's folders", 1)
    return survey.classified(splits)


def _named(survey: Survey, pattern: str) -> list[tuple[str, re.Match[str]]]:
    matches = ((name, re.fullmatch(pattern, name.rpartition("/")[2])) for name in survey.others)
    return [(name, found) for name, found in matches if found]


@contextmanager
def _parsing(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InvalidDatasetError:
        raise
    except Exception as error:  # A damaged file can fail in any way at all.
        raise InvalidDatasetError(
            f"{name} cannot be read as {kind} ({error}); download it again"
        ) from None
