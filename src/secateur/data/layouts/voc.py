"""Pascal VOC: an XML file for each image, with splits by folder or in `ImageSets/Main`."""

import re
from collections.abc import Iterator
from math import isfinite
from xml.etree.ElementTree import Element, ParseError, fromstring

from secateur.data.classes import unite
from secateur.data.dataset import Contents
from secateur.data.layouts.annotations import (
    Annotation,
    ImageIndex,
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
    index, documents = ImageIndex(survey), dict[int, tuple[str, Element]]()
    for name, root in _documents(survey):
        file = index.find(name, name)  # `filename` is often stale, so it comes second
        file = index.find(root.findtext("filename", ""), name) if file is None else file
        if file is None:
            survey.remarks.skip("labelled images that are missing")
        else:
            documents[file] = name, root
    found = {f: {_name(o) for o in root.findall("object")} for f, (_, root) in documents.items()}
    if not any(found.values()) or (not survey.options.layout and _in_class_folders(survey, found)):
        return None

    classes, places = unite([set().union(*found.values())], survey.options.classes)
    listed, labelled = _listed_splits(survey), {}
    for file, (name, root) in documents.items():
        survey.use(name)
        image = survey.tree.names[file]
        split = listed.get(portable(image).stem) or folder_split(image) or "train"
        width, height = (_number(name, root, f"size/{s}", "0") for s in ("width", "height"))
        labelled[file] = Annotation(split, (width, height) if width and height else None)
        for each in root.findall("object"):
            corners = [_number(name, each, f"bndbox/{corner}") for corner in _CORNERS]
            # VOC counts a difficult object as neither found nor missed, as COCO does a crowd.
            difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
            labelled[file].boxes.append((*corners, places[_name(each)], difficult))
    return with_boxes(survey, labelled, classes)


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


def _listed_splits(survey: Survey) -> dict[str, str]:
    """By an image's stem. `val` is a part of `trainval`, and is read after it."""
    splits: dict[str, str] = {}
    for name in sorted(survey.others):
        if match := _LISTS.search(name):
            survey.use(name)
            stems = (line.strip() for line in survey.read_text(name).splitlines())
            splits |= dict.fromkeys(stems, match[1].lower().replace("trainval", "train"))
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
