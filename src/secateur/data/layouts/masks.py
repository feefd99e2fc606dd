"""Segmentation layouts: folders of images and masks under the usual names, and Cityscapes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath

import numpy as np

from secateur.data.dataset import Contents
from secateur.data.layouts.paths import by_split, folders_of, unwrapped
from secateur.data.mask_classes import VOID, MaskHistograms
from secateur.data.partition import ORDER, split_named
from secateur.data.samples import Samples
from secateur.data.survey import Shape, Survey
from secateur.spec.errors import InvalidDatasetError

_MASKS = re.compile(
    r"masks?|labels?|annotations?|annots?|ann_dir|anns?|gt|ground_?truth|segmentation(class|s)?"
    r"|seg|trimaps?|targets?"
)
_IMAGES = re.compile(r"(jpeg)?images?|img_dir|imgs?|inputs?|rgb|photos?|frames?")
_MASK_ENDING = re.compile(r"[_.-](mask|label|seg|segmentation|gt)$")
_IMAGE_ENDING = re.compile(r"[_.-](image|img|rgb|l)$")  # `_L` is how CamVid names its masks.
_CITYSCAPES = re.compile(r"([^/]+)_(leftImg8bit|gt(?:Fine|Coarse)_label(?:Train)?Ids)\.\w+$")

Pairs = dict[str, tuple[int, int | None]]
"""For the path of each image, its file and that of its mask."""


def read_masks(survey: Survey) -> Contents | None:
    pairs = _pair(survey)
    if pairs is None:
        return None
    return _histograms(pairs, survey).interpret(survey.options, survey.remarks)


def read_cityscapes(survey: Survey) -> Contents | None:
    """Read Cityscapes, mapping either raw ids or train ids to its 19 evaluated classes."""
    pairs, kind = _pair_cityscapes(survey)
    if pairs is None and survey.options.layout == "cityscapes":
        pairs = _pair(survey)
    if pairs is None:
        return None
    from torchvision.datasets import Cityscapes  # Slow to import.

    scored = [entry for entry in Cityscapes.classes if not entry.ignore_in_eval]
    names, histograms = [entry.name for entry in scored], _histograms(pairs, survey)
    beyond_train_ids = any(len(scored) <= value < VOID for value in histograms.examples)
    named_raw = kind.endswith("labelIds") and VOID not in histograms.examples
    if named_raw or (beyond_train_ids and "Train" not in kind):
        void = {entry.id for entry in Cityscapes.classes if entry.ignore_in_eval} | {VOID}
        contents = histograms.label(names, [entry.id for entry in scored], void)
    else:
        contents = histograms.label(names, range(len(scored)), {VOID})
    test = contents.splits.get("test")
    if test and test.pixels is not None and not test.pixels.any() and len(contents.splits) > 1:
        # The published test masks are blank.
        contents.splits["test"] = replace(test, masks=None, pixels=None)
    return contents


def _pair_cityscapes(survey: Survey) -> tuple[Pairs | None, str]:
    """The pairs, and which kind of mask they have, such as `gtFine_labelIds`."""
    kinds: dict[str, dict[str, str]] = {}
    for name in survey.images:
        if found := _CITYSCAPES.search(name):
            kinds.setdefault(found[2], {})[found[1]] = name
    images = kinds.pop("leftImg8bit", None)
    if not images or not kinds:
        return None, ""
    kind = max(kinds, key=lambda kind: ("Fine" in kind, len(kinds[kind]), "Train" in kind))
    masks = {frame: survey.images[name] for frame, name in kinds[kind].items()}
    survey.remarks.skip("other annotations", len(survey.images) - len(images) - len(masks))
    return {name: (survey.images[name], masks.get(frame)) for frame, name in images.items()}, kind


def _pair(survey: Survey) -> Pairs | None:
    """Pair images with masks by path, ignoring words such as `images` and `_mask`."""
    keys = {file: _key(name) for name, file in unwrapped(survey.images).items()}
    masks = {key: file for file, (key, is_mask) in keys.items() if is_mask}
    pairs = {
        survey.tree.names[file]: (file, masks.get(key))
        for file, (key, is_mask) in keys.items()
        if not is_mask
    }
    used = {mask for _, mask in pairs.values() if mask is not None}
    if not used:
        _refuse_unpaired(pairs, masks, survey)
        return None
    counts = Counter(key for key, is_mask in keys.values() if is_mask)
    if twice := [masks[key] for key, count in counts.items() if count > 1]:
        raise InvalidDatasetError(
            f"{survey.tree.names[twice[0]]} is one of several masks for an image; keep only one"
        )
    survey.remarks.skip("masks with no image", len(masks) - len(used))
    return pairs


def _refuse_unpaired(pairs: Pairs, masks: Mapping[str, int], survey: Survey) -> None:
    """Refuse `images` and `masks` folders that share no names, or they would become two classes."""
    folders = (PurePosixPath(name.lower()).parent.name for name in pairs)
    if masks and pairs and all(map(_IMAGES.fullmatch, folders)):
        mask = survey.tree.names[next(iter(masks.values()))]
        raise InvalidDatasetError(
            f"no mask has the name of an image ({mask}, {next(iter(pairs))}); "
            "name each mask after its image"
        )


def _key(name: str) -> tuple[str, bool]:
    """The key that pairs an image with its mask, and whether this file is the mask."""
    parent, _, stem = name.lower().rpartition(".")[0].rpartition("/")
    place, is_mask = _place(parent)
    stem, marked = _MASK_ENDING.subn("", stem)
    return f"{place}/{_IMAGE_ENDING.sub('', stem)}", is_mask or bool(marked)


@lru_cache(maxsize=64)
def _place(parent: str) -> tuple[str, bool]:
    kept, is_mask = [], False
    for folder in parent.split("/"):
        for role in (_MASKS, _IMAGES):
            rest = role.sub("", folder, count=1).strip("_- ")
            if rest != folder and (not rest or split_named(rest)):  # `masks`, or `train_masks`
                folder, is_mask = rest, is_mask or role is _MASKS
        kept.append(split_named(folder) or folder)
    return "/".join(filter(None, kept)), is_mask


def _histograms(pairs: Pairs, survey: Survey) -> MaskHistograms:
    mask_of = dict(pairs.values())
    groups = by_split(folders_of({name: file for name, (file, _) in pairs.items()}), survey.remarks)
    files = {
        file for group in groups.values() for image in group for file in (image, mask_of[image])
    }
    shapes = survey.measure(sorted(file for file in files if file is not None))
    splits: dict[str, Samples] = {}
    for split in (split for split in ORDER if split in groups):
        images = [file for file in groups[split] if file in shapes]
        masks = {file: mask for file in images if (mask := mask_of[file]) in shapes}
        splits[split] = survey.files(list(masks or images), shapes)
        if masks:
            _check_sizes(masks, shapes, survey)
            survey.remarks.skip(
                "images with no mask", sum(mask_of[file] is None for file in images)
            )
            splits[split] = replace(splits[split], masks=np.array(list(masks.values())))
    return MaskHistograms(splits)


def _check_sizes(masks: Mapping[int, int], shapes: Mapping[int, Shape], survey: Survey) -> None:
    for image, mask in masks.items():
        (_, height, width), (_, tall, wide) = shapes[image], shapes[mask]
        if (height, width) != (tall, wide):
            raise InvalidDatasetError(
                f"the mask {survey.tree.names[mask]} is {wide}x{tall}, and its image is "
                f"{width}x{height}; save both at one size"
            )
