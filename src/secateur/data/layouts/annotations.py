"""What the layouts of detection data share: their splits, and checking their boxes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from secateur.data.boxes import BoxedFiles, Scene
from secateur.data.dataset import Contents
from secateur.data.partition import ORDER, split_within
from secateur.data.samples import Array, Samples
from secateur.data.survey import Survey
from secateur.spec.errors import InvalidDatasetError

_SLACK = 1.0  # pixels that a box may reach past its image by rounding


@dataclass
class Annotation:
    """One image's labels, as its file has them."""

    split: str
    size: tuple[float, float] | None = None
    """The width and the height that the corners are measured in. None for the image's own."""
    boxes: list[Sequence[float]] = field(default_factory=list)
    """Left, top, right, bottom, the class, and 0, `CROWD` or `DIFFICULT`."""


def portable(path: str) -> PurePosixPath:
    return PurePosixPath(path.strip().replace("\\", "/"))


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def split_of(path: str) -> str | None:
    """The split that the innermost part of a path names."""
    return next(filter(None, map(split_within, reversed(path.split("/")))), None)


def folder_split(image: str) -> str | None:
    return split_of(image.rpartition("/")[0])


def with_boxes(
    survey: Survey, labelled: Mapping[int, Annotation], classes: Sequence[str]
) -> Contents:
    """The labelled images, and as unlabelled splits those of folders that have no labels at all."""
    members: dict[str, list[int]] = defaultdict(list)
    for file, annotation in sorted(labelled.items()):
        members[annotation.split].append(file)
    with_labels = set(members)
    for name, file in survey.images.items():
        if file not in labelled and (split := folder_split(name)) and split not in with_labels:
            members[split].append(file)
    files = [file for each in members.values() for file in each]
    survey.remarks.skip("images with no label", len(survey.images) - len(files))

    shapes, faults = survey.measure(files), Counter[str]()
    # Nothing says whether such boxes were drawn before the image was turned upright, or after.
    for file in labelled.keys() & shapes.keys():
        _, height, width = shapes[file]
        if labelled[file].size == (height, width) != (width, height):
            survey.remarks.skip("images whose labels have the width and the height swapped")
            del shapes[file]
    splits: dict[str, Samples] = {}
    for split in (split for split in ORDER if split in members):
        splits[split] = plain = survey.files([f for f in members[split] if f in shapes], shapes)
        if split in with_labels:
            scenes = np.empty(len(plain), object)
            for place, file in enumerate(plain.inputs.tolist()):
                scenes[place] = _scene(labelled[file], *shapes[file][1:], faults)
            most = max((len(scene.boxes) for scene in scenes), default=0)
            splits[split] = BoxedFiles(
                tree=survey.tree,
                inputs=plain.inputs,
                shape=plain.shape,
                targets=scenes,
                most_boxes=max(most, 1),
            )
    if not faults["kept"]:
        raise InvalidDatasetError(
            "none of the labels is a box inside its image; check their units and the images' "
            "stated sizes, or to use only the images, load the dataset with layout='unlabelled'"
        )
    survey.remarks.skip("boxes with no area in their image", faults["empty"])
    if faults["clipped"]:
        survey.remarks.notes.append(f"Clipped {faults['clipped']:,} boxes to their images.")
    return Contents(splits, tuple(classes), task="detection")


def _scene(annotation: Annotation, height: int, width: int, faults: Counter[str]) -> Scene:
    boxes: Array = np.array(annotation.boxes, np.float64).reshape(-1, 6)
    shares = boxes[:, :4] / ((annotation.size or (width, height)) * 2)
    boxes[:, :4] = shares.clip(0, 1)
    kept = (boxes[:, 2:4] > boxes[:, :2]).all(1)
    outside = (np.abs(shares - boxes[:, :4]) * ((width, height) * 2) > _SLACK).any(1)
    faults.update(kept=int(kept.sum()), empty=int((~kept).sum()))
    faults["clipped"] += int((outside & kept).sum())
    return Scene(height, width, boxes[kept].astype(np.float32))
