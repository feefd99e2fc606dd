"""COCO's JSON: a file for each split, in `annotations/` or beside the images as Roboflow has it."""

import re
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from secateur.data.boxes import CROWD
from secateur.data.dataset import Contents
from secateur.data.image_index import ImageIndex
from secateur.data.layouts.annotations import Annotation, folder_split, split_of, with_boxes
from secateur.data.survey import Survey
from secateur.spec.class_names import listed
from secateur.spec.errors import InvalidDatasetError

_MOST_FILES = 64  # more JSON files than this are one for each image, and no COCO


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Image(_Entry):
    id: str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Box(_Entry):
    image_id: str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = False


class _Category(_Entry):
    id: int
    name: str = Field(min_length=1)
    supercategory: str | None = None


class _Instances(_Entry):
    images: list[_Image]
    annotations: list[_Box]
    categories: list[_Category]


def read_coco(survey: Survey) -> Contents | None:
    if not survey.images or not (files := dict(_instances(survey))):
        return None
    classes = _classes(list(files.values()))
    index, labelled = ImageIndex(survey.images), dict[int, Annotation]()
    for name, instances in files.items():
        own = _annotations(survey, index, name, instances, classes)
        if twice := own.keys() & labelled.keys():
            raise InvalidDatasetError(
                f"{survey.tree.names[min(twice)]} is labelled in {name} and in another of "
                f"{listed(list(files))}; keep one file for each split, and add any missing namesake"
            )
        labelled |= own
    if not labelled:
        names = [image.file_name for each in files.values() for image in each.images]
        raise InvalidDatasetError(
            f"none of the images in {listed(list(files))} is in the dataset ({listed(names, 2)}); "
            "add the images, or correct their `file_name`"
        )
    if not any(annotation.boxes for annotation in labelled.values()):
        raise InvalidDatasetError(
            f"no box in {listed(list(files))} has the `image_id` of an image here; correct the ids"
        )
    return with_boxes(survey, labelled, classes)


def _instances(survey: Survey) -> Iterator[tuple[str, _Instances]]:
    names = [name for name in survey.others if name.lower().endswith(".json")]
    # COCO's own download has captions and keypoints for the same images.
    names = [name for name in names if "instances" in name.rpartition("/")[2]] or names
    for name in names if len(names) <= _MOST_FILES else ():
        text = survey.read_text(name)
        if all(re.search(rf'"{key}"\s*:', text) for key in ("images", "annotations", "bbox")):
            survey.use(name)
            try:
                yield name, _Instances.model_validate_json(text)
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, first["loc"])) or "its text"
                raise InvalidDatasetError(
                    f"{name} is not valid COCO JSON, at {place}: {first['msg']}; correct that, or "
                    "export the labels again"
                ) from None


def _classes(files: list[_Instances]) -> list[str]:
    """In the order of their ids, less the parent of all classes that Roboflow lists as one."""
    names: dict[str, None] = {}
    for each in files:
        used = {box.category_id for box in each.annotations}
        parents = {c.supercategory for c in each.categories if c.id in used}
        for category in sorted(each.categories, key=lambda category: category.id):
            root = category.supercategory == "none" and category.name in parents
            if category.id in used or not root:
                names[category.name] = None
    return list(names)


def _annotations(
    survey: Survey, index: ImageIndex, name: str, instances: _Instances, classes: list[str]
) -> dict[int, Annotation]:
    _check(name, instances)
    by_id: dict[str, Annotation | None] = {}
    by_file: dict[int, Annotation] = {}
    files = index.resolve([(image.file_name, name) for image in instances.images])
    for image, file in zip(instances.images, files, strict=True):
        if file is None:
            by_id[image.id] = None
            survey.remarks.skip("labelled images that are missing")
            continue
        split = split_of(name) or folder_split(survey.tree.names[file]) or "train"
        size = (image.width, image.height) if image.width and image.height else None
        by_id[image.id] = by_file.setdefault(file, Annotation(split, size))
    order = {name: place for place, name in enumerate(classes)}
    places = {each.id: order[each.name] for each in instances.categories if each.name in order}
    for box in instances.annotations:
        if box.category_id not in places:
            raise InvalidDatasetError(
                f"{name} has a box of category {box.category_id}, which is not among its "
                "`categories`; add it there"
            )
        if box.image_id not in by_id:
            survey.remarks.skip("boxes of an image id that is not listed")
        elif annotation := by_id[box.image_id]:
            left, top, width, height = box.bbox
            kind, crowd = places[box.category_id], CROWD if box.iscrowd else 0
            annotation.boxes.append((left, top, left + width, top + height, kind, crowd))
    return by_file


def _check(name: str, instances: _Instances) -> None:
    """Refuse ids that merged files share, and boxes in another form than COCO's."""
    owners: dict[str, str] = {}
    for key, owner in (
        *((f"image id {each.id}", each.file_name) for each in instances.images),
        *((f"category id {each.id}", each.name) for each in instances.categories),
    ):
        if owners.setdefault(key, owner) != owner:
            raise InvalidDatasetError(
                f"{name} gives the {key} to both {owners[key]!r} and {owner!r}; number them anew"
            )
    sizes = {each.id: (each.width or np.inf, each.height or np.inf) for each in instances.images}
    known = [box for box in instances.annotations if box.image_id in sizes]
    first, second = np.hsplit(np.array([box.bbox for box in known]).reshape(-1, 4), 2)
    room = np.array([sizes[box.image_id] for box in known]).reshape(-1, 2) + 1
    could_be_corners = ((first < second) & (second <= room)).all()
    overflowing = int((first + second > room).any(1).sum())
    if len(known) and second.max() <= 1 and (second % 1).any():
        form = "shares of the image"
    elif could_be_corners and overflowing > max(2, len(known) // 10):
        form = "two corners"
    else:
        return
    raise InvalidDatasetError(
        f"the boxes in {name} seem to be {form}, such as {[*known[0].bbox]}; write COCO's [left, "
        "top, width, height] in pixels"
    )
