"""Named arrays: in memory, in an .npz, or in .npy files."""

import io
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from secateur.data.classes import no_label_number, unite
from secateur.data.dataset import Contents, Remarks
from secateur.data.mask_classes import MAX_VALUE, MaskHistograms
from secateur.data.partition import ORDER, split_named
from secateur.data.samples import Array, Arrays, Samples
from secateur.data.survey import Survey
from secateur.data.tree import check_file_size
from secateur.spec.class_names import listed, numbered
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

# In order of precedence: `label_names` are classes, and `data_labels` are labels.
_ROLES = {
    "classes": r"classes|names",
    "y": r"ys?|labels?|targets?|masks?",
    "x": r"xs?|images?|imgs?|inputs?|data|features|signals?|samples",
}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}
_OVERSHOOT = 0.25  # of white, which a resize may add
_MOST_MASK_LEVELS = 32  # in one mask

Grouped = dict[str, dict[str, Array]]


def read_arrays(survey: Survey) -> Contents | None:
    names = [name for name in survey.others if name.lower().endswith((".npy", ".npz"))]
    # A stray mean.npy does not make a folder of images into arrays.
    if not names or (len(survey.images) > len(names) and survey.options.layout is None):
        return None
    arrays: dict[str, Array] = {}
    for name in names:
        arrays |= _load(name, survey)
    return from_arrays(arrays, survey.options, survey.remarks)


def _load(name: str, survey: Survey) -> dict[str, Array]:
    stream, stem = io.BytesIO(survey.read(name)), name[: -len(".npy")]
    try:
        if name.lower().endswith(".npy"):
            return {stem: np.lib.format.read_array(stream, allow_pickle=False)}
        with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            assert archive.zip is not None
            size = sum(entry.file_size for entry in archive.zip.infolist())
            check_file_size(name, size, survey.tree.settings)
            return {f"{stem}/{key}": archive[key] for key in archive}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidDatasetError(
            f"{name} cannot be read ({error}); save plain arrays of numbers or strings, "
            "not of Python objects"
        ) from None


def from_arrays(arrays: Mapping[str, Any], options: DatasetOptions, remarks: Remarks) -> Contents:
    """Arrays named like `x_train` and `y_train`, `test_images`, or just `x` and `y`.

    Several inputs go under their names, or as a dict or a tuple in the place of `x`.
    """
    groups, named = _group(arrays)
    for split, found in named.items():
        groups[split]["x"] = found[_main(found)]
    if others := sorted(
        {name for found in named.values() for name in found if name != _main(found)}
    ):
        remarks.notes.append(
            f"The arrays {listed(others)} are left out, unless the model has inputs of those names."
        )
    names = [group["classes"] for group in groups.values() if "classes" in group]
    if names and options.classes is None:
        classes = tuple(_as_text(names[0].ravel()))
        options = DatasetOptions.parse(options.model_dump() | {"classes": classes})
    inputs = {split: groups[split]["x"] for split in ORDER if "x" in groups.get(split, {})}
    if not inputs:
        raise InvalidDatasetError(
            f"no inputs among the arrays {listed(list(arrays))}; "
            "name them x and y, or x_train, y_train, x_test and y_test"
        )
    targets = {split: group["y"] for split, group in groups.items() if "y" in group}
    if options.layout == "unlabelled":
        targets = {}
    for split, target in targets.items():
        if target.shape[:1] != (count := len(inputs.get(split, ())),):
            raise InvalidDatasetError(
                f"the {split} split has {count} inputs, and labels of shape {target.shape}; "
                "give one label for each input"
            )
    maps = any(sum(side > 1 for side in y.shape[1:]) > 1 for y in targets.values())
    splits = _samples(inputs, options, remarks, masked=maps)
    for split, samples in splits.items():
        splits[split] = replace(samples, named=_per_sample(named[split]), name=_main(named[split]))
    if maps and all(_are_masks(y, inputs[split]) for split, y in targets.items()):
        for split, target in targets.items():
            splits[split] = _with_masks(splits[split], target, split)
        return MaskHistograms(splits).interpret(options, remarks)
    if not maps and all(map(_are_classes, targets.values())):
        return _with_labels(splits, targets, options, remarks)
    for split, y in targets.items():
        splits[split] = replace(splits[split], targets=_targets(y, split, options, maps=maps))
    return _with_targets(splits, list(targets.values()), options, maps=maps)


def _group(arrays: Mapping[str, Any]) -> tuple[Grouped, Grouped]:
    """For each split, its labels and classes by role, and its inputs by name."""
    groups: Grouped = defaultdict(dict)
    named: Grouped = defaultdict(dict)
    with_inputs = set()
    for key, value in arrays.items():
        split, name = _parse_key(key)
        role = _role(name)
        if role == "y" and "mask" in name.lower() and np.ndim(value) == 2:
            role = "x"  # it marks padding: a segmenter's masks have three axes
        if role in ("y", "classes"):
            found, into = {role: value}, groups[split]
        else:
            found, into = _parts(value) or {name: value}, named[split]
            with_inputs |= {split} if role or _parts(value) else set()
        twice = found.keys() & into.keys()
        if role == "x" and "x" in (name, *into) and any(_role(other) for other in into):
            twice = {"x"}  # which of the two a model is to take would be a guess
        if twice:
            raise InvalidDatasetError(
                f"{key!r} is a second array for {twice.pop()!r} of the {split} split; keep only one"
            )
        into |= {name: _as_array(key, array) for name, array in found.items()}
    return groups, {split: named[split] for split in with_inputs}


def _parts(value: Any) -> dict[str, Any]:
    """The inputs in a dict, or in a tuple of arrays that are not just the samples of one input."""
    if (
        isinstance(value, tuple)
        and len({(x.shape[1:], x.dtype) for x in value if hasattr(x, "shape")}) > 1
    ):
        value = dict(enumerate(value))
    return {str(name): x for name, x in value.items()} if isinstance(value, Mapping) else {}


def _parse_key(key: str) -> tuple[str, str]:
    """An array's split, and its name without that."""
    splits = filter(None, map(split_named, reversed(re.split(r"[\W_]+", key))))
    stem = PurePosixPath(key).name
    words = re.split(r"[\W_]+", _UNNAMED.get(stem, stem))
    return next(splits, "train"), "_".join(word for word in words if not split_named(word))


def _role(name: str) -> str | None:
    words = name.lower().split("_")
    return next(
        (r for r, known in _ROLES.items() if any(re.fullmatch(known, w) for w in words)), None
    )


def _main(named: Mapping[str, Array]) -> str:
    """The input that summaries describe, and that a model with one input takes."""
    return max(named, key=lambda name: (_role(name) == "x", named[name].ndim))


def _per_sample(named: dict[str, Array]) -> dict[str, Array]:
    """Those that hold numbers for every sample. The rest are notes, such as a mean."""
    count = len(named[_main(named)])
    return {n: x for n, x in named.items() if x.shape[:1] == (count,) and x.dtype.kind in "buif"}


def _as_array(key: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    try:
        return np.asarray(value)
    except ValueError:
        raise InvalidDatasetError(f"the samples in {key!r} must all have one shape") from None


def _samples(
    inputs: Mapping[str, Array], options: DatasetOptions, remarks: Remarks, *, masked: bool
) -> dict[str, Samples]:
    arranged = {split: _arrange(split, x, masked) for split, x in inputs.items()}
    extremes = np.array([(x.min(), x.max()) for x in arranged.values()], np.float64)
    if not np.isfinite(extremes).all():
        raise InvalidDatasetError("the inputs hold NaN or infinite values; fill or drop those")
    images, normalized = all(x.ndim == 4 for x in arranged.values()), bool(options.normalized)
    signed = extremes.min() < 0
    if options.normalized is None and not options.pixel_max and images and signed:
        normalized = True
        remarks.notes.append("The images have negative values, so they are taken as normalised.")
    # All splits share one scale, or a dark test split would be read differently.
    brightest = float(max((x.max() for x in arranged.values() if x.dtype != np.uint8), default=0))
    splits: dict[str, Samples] = {}
    for split, x in arranged.items():
        plain = normalized or not images
        white = options.pixel_max or (1 if plain else _white(x, brightest))
        unscaled = not (plain or signed or options.pixel_max) and brightest > 1 + _OVERSHOOT
        splits[split] = Arrays(
            inputs=_scaled(x, white),
            shape=x.shape[1:],
            normalized=normalized,
            brightest=brightest if unscaled and white == 1 else None,
        )
    return splits


def _white(x: Array, brightest: float) -> int:
    """Whole numbers say it by their type, or by filling the range of a byte. Floats do not."""
    if x.dtype == np.uint8 or (x.dtype.kind in "iu" and 128 <= brightest <= 255):
        return 255
    return 2**16 - 1 if x.dtype == np.uint16 and brightest > 255 else 1


def _scaled(x: Array, white: float) -> Array:
    """Bytes stay bytes, and are divided by 255 batch by batch."""
    if x.dtype == np.uint8 and white == 255:
        return x
    return x.astype(np.float32, copy=False) if white == 1 else x.astype(np.float32) / white


def _arrange(split: str, x: Array, masked: bool) -> Array:
    """Images become (N, C, H, W). Vectors (N, D) and signals (N, C, L) stay as they are."""
    if x.dtype.kind not in "buif" or x.ndim < 2 or x.size == 0:
        raise InvalidDatasetError(
            f"the {split} inputs are {x.dtype} of shape {x.shape}; "
            "give numbers, with one sample along the first axis"
        )
    # Signals have three axes too, but are neither bytes nor square.
    if x.ndim == 3 and (masked or x.dtype == np.uint8 or x.shape[1] == x.shape[2] >= 8):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] <= 4 and x.shape[1] not in (1, 3) and x.shape[3] < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x


def _with_masks(samples: Samples, masks: Array, split: str) -> Samples:
    assert samples.shape is not None
    size = samples.shape[1:]
    if masks.shape[1:] not in (size, (1, *size), (*size, 1)) or not samples.are_images:
        raise InvalidDatasetError(
            f"the {split} masks have shape {masks.shape[1:]}, and their images {samples.shape}; "
            "give one label for each pixel"
        )
    whole = (masks if masks.dtype.kind in "ui" else masks.astype(np.int64)).reshape(
        len(masks), *size
    )
    if whole.max() > MAX_VALUE:
        raise InvalidDatasetError(f"the {split} masks have labels above {MAX_VALUE:,}")
    values = whole.astype(np.uint16)
    values[whole < 0] = MAX_VALUE
    return replace(samples, masks=values)


def _with_labels(
    splits: dict[str, Samples], ys: Mapping[str, Array], options: DatasetOptions, remarks: Remarks
) -> Contents:
    labels = {split: _labels(y) for split, y in ys.items()}
    numbers = {split: y for split, y in labels.items() if y.dtype.kind == "i"}
    shown = [y for y in numbers.values() if y.max() != -1]  # a test split may be -1 throughout
    blank = no_label_number(Counter(n for y in shown for n in y.tolist()), options, remarks)
    for split, y in numbers.items():
        if y.max() == -1 or not len(known := np.flatnonzero(y != blank)):
            del labels[split]
        elif len(known) < len(y):
            remarks.skip("samples with no label", len(y) - len(known))
            splits[split], labels[split] = splits[split].take(known), y[known]
    if not labels:
        return Contents(splits)
    found = {split: np.unique(y, return_inverse=True) for split, y in labels.items()}
    names = {split: _as_text(values) for split, (values, _) in found.items()}
    classes, position = unite(names.values(), options.classes)
    for split, (_, inverse) in found.items():
        places = np.array([position[name] for name in names[split]])[inverse]
        splits[split] = replace(splits[split], labels=places)
    return Contents(splits, classes)


def _labels(y: Array) -> Array:
    """(N,) whole numbers or names, from those or from one-hot rows."""
    y = y.reshape(len(y), -1)
    if y.shape[1] > 1:
        return y.argmax(axis=1)
    return y[:, 0] if y.dtype.kind in "USO" else y[:, 0].astype(np.int64)


def _with_targets(
    splits: dict[str, Samples], ys: list[Array], options: DatasetOptions, *, maps: bool
) -> Contents:
    if maps:
        return Contents(splits, task="image")
    if not all(map(_are_flags, ys)):
        return Contents(splits, task="regression")
    count = ys[0][0].size
    if len(options.classes or range(count)) != count:
        raise InvalidDatasetError(f"the labels have {count} columns; give as many `classes`")
    return Contents(splits, options.classes or numbered(count), task="multilabel")


def _targets(y: Array, split: str, options: DatasetOptions, *, maps: bool) -> Array:
    """As floats; or as images, scaled by the rule for their inputs."""
    if y.dtype.kind not in "buif" or not np.isfinite(y).all():
        raise InvalidDatasetError(
            f"the {split} labels hold NaN or text among their numbers; fill or drop those"
        )
    if not maps:
        return y.astype(np.float32)
    y = _arrange(split, y, masked=True)
    return _scaled(y, options.pixel_max or (1 if options.normalized else _white(y, y.max())))


def _are_classes(y: Array) -> bool:
    y = y.reshape(len(y), -1)
    if y.shape[1] == 1:
        return y.dtype.kind in "USO" or _is_whole(y)
    return _are_flags(y) and bool((y.sum(axis=1) == 1).all())


def _are_masks(y: Array, x: Array) -> bool:
    """As against images, which have fractions, colours, or as many levels as their inputs."""
    planes = sum(side > 1 for side in y.shape[1:])
    if planes > 2 or not _is_whole(y):
        return False
    grey = sum(side > 1 for side in x.shape[1:]) == 2
    return not (
        grey
        and x.dtype == y.dtype
        and np.median([len(np.unique(each)) for each in y[:16]]) > _MOST_MASK_LEVELS
    )


def _are_flags(y: Array) -> bool:
    return y.dtype.kind in "buif" and bool(np.isin(y, (0, 1)).all())


def _is_whole(y: Array) -> bool:
    return y.dtype.kind in "bui" or (
        y.dtype.kind == "f" and bool(np.isfinite(y).all() and not (y % 1).any())
    )


def _as_text(values: Array) -> list[str]:
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()]
