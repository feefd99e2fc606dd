"""Pascal VOC: an XML file for each image, with splits by folder or in `ImageSets/Main`."""

import re
from collections.abc import Iterator
from math import isfinite
from xml.etree.ElementTree import Element, ParseError, fromstring

from secateur.data.boxes import DIFFICULT
from secateur.data.classes import unite
from secateur.data.dataset import Contents
from secateur.data.image_index import ImageIndex
from secateur.data.layouts.annotations import (
    Annotation,
    folder_split,
    portable,
    with_boxes,
)
from secateur.data.survey import Survey
from secateur.spec.class_names import fold
from secateur.spec.errors import InvalidDatasetError

_LISTS = re.compile(r"imagesets/(?:main/)?(trainval|train|val|test)\.txt$", re.IGNORECASE)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(survey: Survey) -> Contents | None:
    if not (roots := dict(_documents(survey))):
        return None
    index = ImageIndex(survey.images)
    documents = _by_image(roots, index)
    found = {f: {_name(o) for o in root.findall("object")} for f, (_, root) in documents.items()}
    if not any(found.values()) or (not survey.options.layout and _in_class_folders(survey, found)):
        return None

    classes, places = unite([set().union(*found.values())], survey.options.classes)
    survey.remarks.skip("labelled images that are missing", len(roots) - len(documents))
    listed, labelled = _listed_splits(survey, index), {}
    corners = {
        name: [
            [_number(name, each, f"bndbox/{c}") for c in _CORNERS]
            for each in root.findall("object")
        ]
        for name, root in documents.values()
    }
    values = [value for boxes in corners.values() for box in boxes for value in box]
    shares = max(values) <= 1 and any(value % 1 for value in values)
    # VOC's first pixel is 1, and a box includes both its corners. Tools that write a 0 do neither.
    first = int(min(values) >= 1)
    for file, (name, root) in documents.items():
        survey.use(name)
        split = listed.get(file) or folder_split(survey.tree.names[file]) or "train"
        width, height = (_number(name, root, f"size/{s}", "0") for s in ("width", "height"))
        size = (1, 1) if shares else (width, height) if width and height else None
        labelled[file] = Annotation(split, size)
        for each, (left, top, *far) in zip(root.findall("object"), corners[name], strict=True):
            hard = each.findtext("difficult", "").strip().lower() in ("1", "true")
            box = left - first, top - first, *far, places[_name(each)], DIFFICULT * hard
            labelled[file].boxes.append(box)
    return with_boxes(survey, labelled, classes)


def _by_image(roots: dict[str, Element], index: ImageIndex) -> dict[int, tuple[str, Element]]:
    """By the file's own name; `filename` is often stale, so it comes second."""
    documents: dict[int, tuple[str, Element]] = {}
    for own_name in (True, False):
        left = sorted(roots.keys() - {name for name, _ in documents.values()})
        wanted = [
            name[: -len(".xml")] if own_name else roots[name].findtext("filename", "")
            for name in left
        ]
        for name, file in zip(
            left, index.resolve([*zip(wanted, left, strict=True)], by_folder=False), strict=True
        ):
            if file is not None:
                documents.setdefault(file, (name, roots[name]))
    return documents


def _documents(survey: Survey) -> Iterator[tuple[str, Element]]:
    for name in (name for name in survey.others if name.lower().endswith(".xml")):
        if survey.images and "<annotation" in (text := survey.read_text(name)):
            try:
                root = fromstring(text.strip())
            except ParseError as error:
                raise InvalidDatasetError(f"{name} is not valid XML ({error}); mend it") from None
            if root.tag == "annotation":
                yield name, root


def _in_class_folders(survey: Survey, names: dict[int, set[str]]) -> bool:
    """As in ImageNet, which is for classification although it comes with boxes."""
    folders = {file: fold(portable(survey.tree.names[file]).parent.name) for file in names}
    inside = sum(folders[file] in map(fold, own) for file, own in names.items())
    return len(set(folders.values())) > 1 and 2 * inside > len(names)


def _listed_splits(survey: Survey, index: ImageIndex) -> dict[int, str]:
    """`val` is a part of `trainval`, and is read after it."""
    splits: dict[int, str] = {}
    for name in sorted(survey.others):
        if match := _LISTS.search(name):
            survey.use(name)
            lines = filter(None, map(str.strip, survey.read_text(name).splitlines()))
            files = index.resolve([(line, name) for line in lines], by_folder=False)
            if files and not (found := [file for file in files if file is not None]):
                raise InvalidDatasetError(f"{name} names none of the images; list one on each line")
            splits |= dict.fromkeys(
                found if files else (), match[1].lower().replace("trainval", "train")
            )
    return splits


def _name(element: Element) -> str:
    return element.findtext("name", "").strip() or "object"


def _number(file: str, element: Element, path: str, default: str = "") -> float:
    text = (element.findtext(path) or default).strip()
    try:
        if isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise InvalidDatasetError(f"{file} has {text!r:.40} for {path}; write a number of pixels")
