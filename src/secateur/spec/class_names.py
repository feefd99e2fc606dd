"""Matching a dataset's class names to a model's outputs."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from secateur.spec.base import suggest
from secateur.spec.classes import find_classes, imagenet
from secateur.spec.coco_classes import coco_names, respelt
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card


def fold(name: str) -> str:
    """Normalise a class name's case, separators and leading zeros, for comparison."""
    if name.isdecimal():
        return str(int(name))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold())


def are_numbers(names: Collection[str]) -> bool:
    return bool(names) and all(name.isdecimal() for name in names)


def counts_from(numbers: Collection[str], count: int) -> int:
    """1 if the numbers are all of 1 to `count`, and otherwise 0."""
    return int({*map(int, numbers)} == {*range(1, count + 1)})


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def find_by_name(wanted: Sequence[str], offered: Sequence[str]) -> dict[str, int]:
    """The position in `offered` of each wanted name that has exactly one match."""
    plain = {name: fold(name) if name.isdecimal() else name for name in (*wanted, *offered)}
    found = find_classes([plain[name] for name in wanted], [plain[name] for name in offered])
    return {name: found[plain[name]][0] for name in wanted if len(found[plain[name]]) == 1}


class ClassMatch(NamedTuple):
    outputs: list[int]
    """For each class of the dataset, its position among the model's classes."""
    names: tuple[str, ...]
    """The model's classes, named from the data where it had no names."""
    note: str | None = None


def match(classes: Sequence[str], card: Card, examples: Mapping[int, str]) -> ClassMatch:
    """Match a dataset's classes to a model's. `examples` names a mask for each class."""
    width = card.class_count
    names = card.classes
    if card.detections and (coco := names or coco_names(width)):
        found = find_by_name(plain := respelt(classes), respelt(coco))
        if len(found) == len(classes):
            note = "The model names no classes, so its outputs are taken as COCO's."
            return ClassMatch([found[name] for name in plain], coco, None if names else note)
    if "-1" in classes and len(classes) == width + 1 and "-1" not in (names or ()):
        raise MismatchError(
            f"the dataset has the label -1 beside the model's {width} classes; if it means no "
            "label, load the dataset with ignore_label=-1"
        )
    if names is None and card.num_classes == len(classes) == 1 and not are_numbers(classes):
        return ClassMatch([width - 1], (f"not {classes[0]}", classes[0])[-width:])
    if names is None and width == len(imagenet()) and set(classes) <= set(imagenet()):
        names = tuple(imagenet().values())
    if names is None:
        return _match_unnamed(classes, width, examples)

    found = find_by_name(classes, names)
    if len(found) == len(classes):
        return ClassMatch([found[name] for name in classes], names)
    if names == numbered(width):  # Mere positions, from data that had no names.
        return _match_unnamed(classes, width, examples)
    if are_numbers(classes) and not are_numbers(names):
        if counts_from(classes, width):
            note = f"The labels run from 1 to {width}, so 1 is taken as {names[0]!r}."
            return ClassMatch([int(name) - 1 for name in classes], names, note)
        _check_range(classes, width, examples)
        note = "The labels are numbers, so each is taken as a position in the model's classes."
        return ClassMatch([int(name) for name in classes], names, note)
    missing = [name for name in classes if name not in found]
    raise MismatchError(
        f"the model has no class for the dataset's {listed(missing)} "
        f"({suggest(missing[0], names)}); load the model with `classes` that match the dataset, "
        f"or with num_classes={len(classes)} to train a new head"
    )


def _match_unnamed(classes: Sequence[str], width: int, examples: Mapping[int, str]) -> ClassMatch:
    numbers = are_numbers(classes)
    if len(classes) == width:
        outputs, names = list(range(width)), tuple(classes)
    elif numbers:
        _check_range(classes, width, examples)
        outputs, names = [int(name) for name in classes], numbered(width)
    else:
        shifted = width == len(classes) + 1 or width == len(imagenet()) + 1
        raise MismatchError(
            f"the dataset has {len(classes)} classes, and the model has {width} outputs with no "
            "names; load the model with `classes` to name its outputs, "
            + ("with class_offset=1 if the first is a background class, " if shifted else "")
            + 'with task="embedding" if they are features, '
            + f"or with num_classes={len(classes)} to train a new head"
        )
    note = None
    if not numbers:
        note = f"The model names no classes, so its outputs are taken as {listed(classes)}."
    elif not examples and list(classes) != sorted(classes):
        note = (
            "The model names no classes, so numbered classes go in numeric order (2 before 10). "
            "torchvision's ImageFolder sorts them as text (10 before 2): if the model was trained "
            "that way, load it with `classes` in that order."
        )
    return ClassMatch(outputs, names, note)


def _check_range(classes: Sequence[str], width: int, examples: Mapping[int, str]) -> None:
    top = max(map(int, classes))
    if top < width:
        return
    if top == width and min(map(int, classes)) > 0:
        raise MismatchError(
            f"the dataset has the label {top} and no 0, and the model's {width} classes count from "
            f"0; if the labels count from 1, load the model with classes=['1', ..., '{width}']"
        )
    mask = examples.get(len(classes) - 1)
    raise MismatchError(
        f"{mask or 'the dataset'} has the label {top}, and the model's {width} classes end at "
        f"{width - 1}; "
        + (f"load the dataset with ignore_label={top} if it means unlabelled, or " if mask else "")
        + f"load the model with num_classes={top + 1}"
    )
