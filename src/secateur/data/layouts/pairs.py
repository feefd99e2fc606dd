"""Paired folders for image-to-image models, such as `noisy` and `clean`, or `lr` and `hr`."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateur.data.dataset import Contents
from secateur.data.image_shape import ImageShape, as_float
from secateur.data.images import decode
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.partition import ORDER, split_named
from secateur.data.samples import Files, Ints, Samples
from secateur.data.survey import Survey
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.models import Card

_SOURCES = re.compile(
    r"inputs?|sources?|nois[ye]|lr|lq|low|low_?res|blur(ry|red)?|degraded|hazy|rainy"
)
_TARGETS = re.compile(r"targets?|clean|hr|hq|high|high_?res|sharp|clear|gt|ground_?truth")
_SCALE = re.compile(r"_?x\d$")  # as in DIV2K's 0001x2.png
_FEWEST_LEVELS, _LEAST_CORRELATION = 32, 0.3


@dataclass(frozen=True, kw_only=True, eq=False)
class ImagePairs(Files):
    """`targets` are files too."""

    target_channels: int
    scale: float
    """How many times as wide as its input a target is."""

    def read_targets(self, indices: Ints, card: Card, outputs: Tensor | None) -> Tensor:
        assert self.targets is not None
        height, width = (round(self.scale * side) for side in card.input_size[1:])
        frame = ImageShape(self.target_channels, height, width, interpolation=card.interpolation)
        images = [
            decode(self.tree, file, frame.channels, 4 * width) for file in self.targets[indices]
        ]
        pixels = np.stack([np.atleast_3d(np.asarray(frame.fit_image(image))) for image in images])
        return as_float(torch.from_numpy(pixels).permute(0, 3, 1, 2))


def read_pairs(survey: Survey) -> Contents | None:
    sources, targets = (_by_key(survey, side) for side in (_SOURCES, _TARGETS))
    target_of = {file: targets[key] for key, file in sources.items() if key in targets}
    stated = survey.options.layout == "pairs"
    if not target_of or not (stated or _are_alike(survey, target_of)):
        return None
    survey.remarks.skip("images with no partner", len(survey.images) - 2 * len(target_of))
    shapes = survey.measure([*target_of, *target_of.values()])
    target_of = {file: other for file, other in target_of.items() if {file, other} <= shapes.keys()}
    scales = {file: shapes[other][2] / shapes[file][2] for file, other in target_of.items()}
    scale = float(np.median([*scales.values()]))
    if odd := [file for file, own in scales.items() if abs(own / scale - 1) > 0.02]:
        raise InvalidDatasetError(
            f"the target of {survey.tree.names[odd[0]]} is {scales[odd[0]]:.3g} times as wide as "
            f"it, and most are {scale:.3g} times; give every pair the same scale"
        )
    # Without the folder that names their side, the paths show only the splits.
    paths = folders_of({f"{key}.png": file for key, file in sources.items() if file in target_of})
    groups, channels = (
        by_split(paths, survey.remarks),
        max(shapes[t][0] for t in target_of.values()),
    )
    splits: dict[str, Samples] = {}
    for split in (split for split in ORDER if split in groups):
        files = survey.files(sorted(groups[split]), shapes)
        splits[split] = ImagePairs(
            tree=survey.tree,
            inputs=files.inputs,
            shape=files.shape,
            targets=np.array([target_of[file] for file in files.inputs]),
            target_channels=channels,
            scale=scale,
        )
    return Contents(splits, task="image")


def _by_key(survey: Survey, side: re.Pattern[str]) -> dict[str, int]:
    """One side's files, by their paths without the word that names the side."""
    found = {}
    for name, file in survey.images.items():
        *folders, stem = name.lower().rpartition(".")[0].split("/")
        for place, folder in reversed(list(enumerate(folders))):
            split = [word for word in re.split(r"[_ -]", folder) if split_named(word)]
            if side.fullmatch(re.sub("|".join(split) or "$^", "", folder).strip("_ -")):
                found[
                    "/".join(
                        [*folders[:place], *split, *folders[place + 1 :], _SCALE.sub("", stem)]
                    )
                ] = file
                break
    return found


def _are_alike(survey: Survey, target_of: dict[int, int]) -> bool:
    """As against masks, which have few levels, and classes such as `blurry` and `sharp`."""
    votes = []
    for pair in list(target_of.items())[:5]:
        source, target = (decode(survey.tree, file, 1, 256) for file in pair)
        small = [np.asarray(image.resize((16, 16)), float).ravel() for image in (source, target)]
        varied = (
            len(np.unique(np.asarray(target))) >= _FEWEST_LEVELS
            and small[0].std() * small[1].std() > 0
        )
        votes.append(varied and np.corrcoef(np.stack(small))[0, 1] > _LEAST_CORRELATION)
    return 2 * sum(votes) > len(votes)
