"""What the layouts of detection data share: finding images, and checking their boxes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from secateur.data.boxes import BoxedFiles, Scene
from secateur.data.dataset import Contents
from secateur.data.samples import Array, Samples
from secateur.data.splits import ORDER, split_within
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
    """Left, top, right, bottom, the class, and 1 for a crowd."""


class ImageIndex:
    """Finds the image that a label means, whatever machine its path is from."""

    def __init__(self, survey: Survey) -> None:
        self._by_stem: dict[str, list[tuple[PurePosixPath, int]]] = defaultdict(list)
        for name, file in survey.images.items():
            path = PurePosixPath(name.casefold())
            self._by_stem[path.stem].append((path, file))

    def find(self, name: str, label_file: str) -> int | None:
        """Among images of one name: by the rest of its path, by split, then by nearness."""
        wanted, near = portable(name.casefold()), PurePosixPath(label_file.casefold())

        def likeness(entry: tuple[PurePosixPath, int]) -> tuple[int, bool, int, int]:
            path = entry[0]
            return (
                shared_start(path.parts[::-1], wanted.parts[::-1]),
                split_of(str(path.parent)) == split_of(label_file),
                shared_start(path.parts, near.parts),
                len({*path.parts} & {*near.parts}),
            )

        return max(self._by_stem.get(wanted.stem, ()), key=likeness, default=(None, None))[1]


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
            "none of the labels is a box inside its image; check their units, or to use only the "
            "images, load the dataset with layout='unlabelled'"
        )
    survey.remarks.skip("boxes with no area in their image", faults["empty"])
    notes = {
        "clipped": "Clipped {:,} boxes to their images.",
        "turned": "The labels of {:,} images have their width and height swapped, as when a tool "
        "ignores EXIF rotation. Check those boxes in the report.",
    }
    survey.remarks.notes += [text.format(faults[key]) for key, text in notes.items() if faults[key]]
    return Contents(splits, tuple(classes), task="detection")


def _scene(annotation: Annotation, height: int, width: int, faults: Counter[str]) -> Scene:
    boxes: Array = np.array(annotation.boxes, np.float64).reshape(-1, 6)
    shares = boxes[:, :4] / ((annotation.size or (width, height)) * 2)
    boxes[:, :4] = shares.clip(0, 1)
    kept = (boxes[:, 2:4] > boxes[:, :2]).all(1)
    outside = (np.abs(shares - boxes[:, :4]) * ((width, height) * 2) > _SLACK).any(1)
    faults.update(kept=int(kept.sum()), empty=int((~kept).sum()))
    faults["clipped"] += int((outside & kept).sum())
    faults["turned"] += width != height and annotation.size == (height, width)
    return Scene(height, width, boxes[kept].astype(np.float32))
