"""YOLO's folders: a text file of boxes for each image, and `data.yaml` for names and splits."""

import re
from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any

from ruamel.yaml import YAML, YAMLError

from secateur.data.dataset import Contents
from secateur.data.image_index import ImageIndex
from secateur.data.layouts.annotations import (
    Annotation,
    folder_split,
    portable,
    shared_start,
    with_boxes,
)
from secateur.data.partition import ORDER, split_named
from secateur.data.survey import Survey
from secateur.spec.class_names import numbered
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.models import MAX_CLASSES

_NAME_FILES = re.compile(r"(^|/)(classes\.txt|[^/]*\.names|_darknet\.labels)$", re.IGNORECASE)
_FARTHEST = 2.0  # a share of the image beyond this is no overhang, but pixels


def read_yolo(survey: Survey) -> Contents | None:
    texts = {name.lower(): name for name in survey.others if name.lower().endswith(".txt")}
    label_of = {
        file: next((texts[path] for path in _label_paths(name) if path in texts), None)
        for name, file in survey.images.items()
    }
    if not (found := [*filter(None, label_of.values())]):
        return None
    config = _config(survey)
    names = survey.options.classes or _names(survey, config)
    if not (names or survey.options.layout or _starts_with_a_box(survey, found)):
        return None  # captions, say

    split_of = _stated_splits(survey, config) or {
        file: folder_split(name) or "train" for name, file in survey.images.items()
    }
    # An image without a file shows nothing, unless its whole split has none.
    with_labels = {split_of.get(file) for file, name in label_of.items() if name}
    labelled = {
        file: Annotation(split, (1, 1), _boxes(survey, label_of[file], names, config))
        for file, split in split_of.items()
        if split in with_labels
    }
    top = max((int(box[4]) for each in labelled.values() for box in each.boxes), default=0)
    return with_boxes(survey, labelled, names or numbered(top + 1))


def _label_paths(image: str) -> Iterator[str]:
    """With `labels` in place of the last `images`; beside the image; or in `labels` there."""
    *folders, stem = image.lower().rpartition(".")[0].split("/")
    if "images" in folders:
        place = len(folders) - 1 - folders[::-1].index("images")
        yield "/".join([*folders[:place], "labels", *folders[place + 1 :], f"{stem}.txt"])
    for inner in ([], ["labels"]):
        yield "/".join([*folders, *inner, f"{stem}.txt"])


def _starts_with_a_box(survey: Survey, names: list[str]) -> bool:
    texts = (survey.read_text(name).strip() for name in names[:20])
    return bool(re.match(r"\d[\d.]*([ \t]+[-\d.,eE]+){4}", next(filter(None, texts), "")))


def _config(survey: Survey) -> dict[str, Any]:
    """The topmost YAML file that names classes."""
    names = [name for name in survey.others if name.lower().endswith((".yaml", ".yml"))]
    for name in sorted(names, key=lambda name: (name.count("/"), "data" not in name.lower())):
        if not re.search(r"\bnames\s*:", text := survey.read_text(name)):
            continue
        survey.use(name)
        try:
            config = YAML(typ="base").load(text)  # all as text, for classes called `no` or `007`
        except (YAMLError, RecursionError) as error:
            reason = " ".join(str(error).split())
            raise InvalidDatasetError(
                f"{name} is not valid YAML ({reason:.200}); mend it"
            ) from None
        if isinstance(config, dict) and "names" in config:
            return config
    return {}


def _names(survey: Survey, config: dict[str, Any]) -> Sequence[str]:
    if not config:
        name = next(filter(_NAME_FILES.search, survey.others), None)
        if name is None:
            return ()
        survey.use(name)
        return [line.strip() for line in survey.read_text(name).strip().splitlines()]
    names = config["names"]
    if isinstance(names, dict) and all(str(key).isdecimal() for key in names):
        by_index = {int(key): name for key, name in names.items()}
        count = min(max(by_index, default=0) + 1, MAX_CLASSES)
        names = [by_index.get(index, str(index)) for index in range(count)]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InvalidDatasetError(
            "`names` in the dataset's YAML must be a list such as [cat, dog], or a map such as "
            "{0: cat, 1: dog}"
        )
    return names


def _stated_splits(survey: Survey, config: dict[str, Any]) -> dict[int, str]:
    """Each image's split by the YAML. Empty where one of its paths fits nothing here."""
    stated = {split_named(str(key)): value for key, value in config.items() if value}
    found: dict[int, str] = {}
    for split in (split for split in ORDER if split in stated):
        paths = stated[split] if isinstance(stated[split], list) else [stated[split]]
        for path in (path for path in paths if isinstance(path, str)):
            files = _images_at(survey, path, split)
            if not files and split != "test":
                return {}
            found = dict.fromkeys(files, split) | found  # where two splits share images, the first
    return found


def _images_at(survey: Survey, path: str, split: str) -> list[int]:
    """In the folder, or in the list of images, whose path here ends most like this one."""
    wanted = portable(path.lower()).parts[::-1]

    def likeness(name: str) -> int:
        return shared_start(name.lower().split("/")[::-1], wanted)

    if path.lower().endswith(".txt"):
        if not likeness(listing := max(survey.others, key=likeness)):
            return []
        survey.use(listing)
        lines = [(line, listing) for line in survey.read_text(listing).splitlines() if line.strip()]
        return [file for file in ImageIndex(survey.images).resolve(lines) if file is not None]
    leaves = {name.rpartition("/")[0] for name in survey.images}
    folders = {str(each) for leaf in leaves for each in (portable(leaf), *portable(leaf).parents)}
    folders = {each for each in folders if folder_split(f"{each}/") in (split, None)} | {
        each for each in folders if likeness(each) > 1
    }
    if not (best := max(map(likeness, folders), default=0)):
        return []
    chosen = tuple(f"{each}/" for each in folders if likeness(each) == best)
    return [file for name, file in survey.images.items() if name.startswith(chosen)]


def _boxes(
    survey: Survey, name: str | None, names: Sequence[str], config: dict[str, Any]
) -> list[Sequence[float]]:
    if name is None:
        return []
    survey.use(name)
    boxes: list[Sequence[float]] = []
    for number, line in enumerate(survey.read_text(name).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                boxes.append(_box(fields[: 5 if "kpt_shape" in config else None], len(names)))
            except ValueError as error:
                raise InvalidDatasetError(
                    f"{name}, line {number} ({line!r:.60}): {error}"
                ) from None
    return boxes


def _box(fields: list[str], classes: int) -> Sequence[float]:
    """From a centre and a size, or around a polygon."""
    form = "write the class's number, then the centre's x and y, the width and the height"
    try:
        kind, *values = (float(field.replace(",", ".")) for field in fields)
    except ValueError:
        raise ValueError(form) from None
    polygon = len(values) >= 6 and len(values) % 2 == 0
    if not (len(values) == 4 or polygon) or not all(map(isfinite, [kind, *values])):
        raise ValueError(form)
    if max(map(abs, values)) > _FARTHEST:
        raise ValueError("it seems to be in pixels; divide by the image's width and height")
    if not (kind.is_integer() and 0 <= kind < (classes or MAX_CLASSES)):
        raise ValueError(f"there is no class {kind:g} among the {classes} names; count from 0")
    if polygon:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys), kind, 0
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, kind, 0
