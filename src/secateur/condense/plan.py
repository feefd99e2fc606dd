"""The options of a `condense` step, with every default filled in from the method and the data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from secateur.condense import pools
from secateur.data.augment import AugmentationPolicy
from secateur.data.dataset import Dataset
from secateur.data.image_shape import SMALL
from secateur.data.saving import is_pictures
from secateur.spec.condensation import Condense, Distance, Method, Start
from secateur.spec.datasets import Augmentation
from secateur.spec.distortions import DsaAugmentation
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card

_DSA = DsaAugmentation(type="dsa")
_DEFAULTS: dict[Method, dict[str, Any]] = {
    "expert": {"start": "kmeans", "iterations": 300, "lr": 0.05, "real_images": 48},
    "dc": {"start": "noise", "iterations": 1000, "lr": 0.1},
    "dsa": {"start": "random", "iterations": 1000, "lr": 0.1, "augment": _DSA},
    "dm": {"start": "random", "iterations": 20_000, "lr": 1.0, "augment": _DSA},
    "random": {"start": "random"},
    "kmeans": {"start": "kmeans"},
}
# By images a class: DC's outer loop (matching steps) and inner loop (network steps).
_LOOPS = {1: (1, 1), 10: (10, 50), 20: (20, 25), 30: (30, 20), 40: (40, 15), 50: (50, 10)}
_REDUCED_SIDE = 64
_LEAST_TILE = 8  # pixels across, below which the default makes no tiles


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields that share a name with `Condense`'s mean the same."""

    method: Method
    card: Card
    """Describes a network that takes full-size images."""
    architecture: str
    expert_architecture: str
    judges: tuple[str, ...]
    """The architectures to evaluate on."""
    images_per_class: int
    tiles: int
    start: Start
    iterations: int = 0
    lr: float = 0.0
    real_images: int = 256
    augment: DsaAugmentation | None = None
    distance: Distance = "layerwise"
    matching_steps: int = 1
    network_steps: int = 0
    network_lr: float = 0.01

    @property
    def count(self) -> int:
        """The number of tiles in each class."""
        return self.images_per_class * self.tiles

    @property
    def tile_size(self) -> tuple[int, int]:
        _, height, width = self.card.input_size
        return height // math.isqrt(self.tiles), width // math.isqrt(self.tiles)

    @property
    def steps(self) -> int:
        return self.iterations * self.matching_steps

    @property
    def needs_expert(self) -> bool:
        return self.method == "expert" or self.start == "kmeans"


def write_plan(step: Condense, dataset: Dataset) -> Plan:
    """Fill in the defaults, and refuse data that cannot be condensed."""
    _check_data(dataset, step.images_per_class)
    card = _card(step, dataset)
    shortest = min(card.input_size[1:])
    tiles = step.tiles or (4 if step.method == "expert" and shortest >= 2 * _LEAST_TILE else 1)
    if math.isqrt(tiles) > shortest:
        raise InvalidRequestError(
            f"tiles: images of {list(card.input_size[1:])} cannot be cut into {tiles}; use fewer"
        )
    architecture = step.architecture or _convnet(shortest)
    fields = dict(_DEFAULTS[step.method])
    if step.method == "expert":
        flips = AugmentationPolicy.choose(Augmentation(), dataset.splits["train"], card).flip
        operations = ("crop", "flip") if flips else ("crop",)
        fields["augment"] = DsaAugmentation(type="dsa", operations=operations, per_batch="all")
    if step.method in ("dc", "dsa"):
        fields["matching_steps"], fields["network_steps"] = loops(step.images_per_class * tiles)
    fields |= {k: v for k, v in step if k in Plan.__dataclass_fields__ and v is not None}
    fields |= {
        "tiles": tiles,
        "architecture": architecture,
        "augment": fields.get("augment") or None,
    }
    return Plan(
        card=card,
        expert_architecture=step.architecture or pools.varied(architecture, width=32),
        judges=_evaluated_architectures(step, architecture),
        **fields,
    )


def loops(count: int) -> tuple[int, int]:
    """DC's outer and inner loop counts for `count` images a class, interpolated from `_LOOPS`."""
    matching, network = zip(*_LOOPS.values(), strict=True)
    counts = list(_LOOPS)
    return round(np.interp(count, counts, matching)), round(np.interp(count, counts, network))


def _check_data(dataset: Dataset, wanted: int) -> None:
    summary, train = dataset.summary, dataset.splits.get("train")
    if dataset.legend is not None:
        problem = "it has segmentation masks; give images with one class each"
    elif train is None:
        problem = "it has no 'train' split; add one, or give the images with no split folder"
    elif train.labels is None:
        problem = "its training images have no labels; put them in a folder for each class"
    elif not is_pictures(train):
        problem = "the result is 8-bit pictures; give grey or RGB images that are not normalised"
    elif len(summary.classes) < 2:
        problem = "it has one class only; give at least two"
    elif (fewest := min(counts := summary.class_counts["train"])) < wanted:
        name = summary.classes[counts.index(fewest)]
        raise InvalidRequestError(
            f"images_per_class: the class {name!r} has only {fewest} training images, fewer than "
            f"{wanted}; ask for fewer, or add some"
        )
    else:
        return
    raise InvalidRequestError(f"the dataset cannot be condensed: {problem}")


def _card(step: Condense, dataset: Dataset) -> Card:
    channels, *sides = dataset.splits["train"].shape or (3, _REDUCED_SIDE, _REDUCED_SIDE)
    if math.prod(sides) > SMALL:
        sides = [max(1, round(side * _REDUCED_SIDE / max(sides))) for side in sides]
    classes = dataset.summary.classes
    return Card(
        input_size=(channels, *(step.image_size or sides)),
        task="classification",
        num_classes=len(classes),
        classes=classes,
        weights="random",
    )


def _convnet(shortest: int) -> str:
    """The name of the published ConvNet, at the depth that pools to about 4x4 pixels."""
    depth = max(1, round(math.log2(shortest)) - 2)
    return "convnet" if depth == 3 else f"convnet:depth={depth}"


def _evaluated_architectures(step: Condense, architecture: str) -> tuple[str, ...]:
    if (wanted := step.evaluation) is None:
        return ()
    names = wanted.architectures or pools.members(wanted.pool or "itself", architecture)
    return tuple(dict.fromkeys(names))
