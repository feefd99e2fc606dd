"""Feeding a model that takes several inputs, or whole numbers, from a dataset's named arrays."""

from collections.abc import Mapping

import numpy as np

from secateur.data.samples import Array, Samples
from secateur.spec.class_names import listed
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card, Input


def match_arrays(samples: Samples, card: Card) -> dict[int, Array]:
    """The array for each input, by its place. An image is left to `Samples.read`, which fits it."""
    if not card.inputs:
        return {}
    wanted, named = dict(enumerate(card.inputs)), dict(samples.named)
    if card.takes_images and samples.are_images:
        del wanted[card.main_input]
        named.pop(samples.name, None)
    names = [spec.name for spec in wanted.values()]
    if not named.keys() >= {*names}:
        by_place = len(named) == len(names) and (len(names) == 1 or all(map(str.isdecimal, named)))
        if not by_place:
            raise MismatchError(
                f"the model takes the inputs {listed([each.name for each in card.inputs])}, and "
                f"the dataset has {listed([*samples.named]) if named else 'only one'}; "
                "give an array for each, as in {'x': {NAME: array, ...}, 'y': labels}"
            )
        named = dict(zip(names, named.values(), strict=True))
    _check_lengths(card, named)
    return {place: _checked(spec, named[spec.name]) for place, spec in wanted.items()}


def _checked(spec: Input, array: Array) -> Array:
    sizes = zip(spec.shape, array.shape, strict=False)
    if array.ndim != len(spec.shape) or any(type(want) is int and want != n for want, n in sizes):
        raise MismatchError(
            f"the model's {spec.name} has the shape {spec.shape}, and the dataset's {array.shape}; "
            "give it in the model's shape"
        )
    if spec.dtype != "float32" and array.dtype.kind == "f" and (array % 1).any():
        raise MismatchError(f"the model's {spec.name} takes whole numbers; give it {spec.dtype}")
    if spec.vocabulary and not 0 <= array.min() <= array.max() < spec.vocabulary:
        raise MismatchError(
            f"the dataset's {spec.name} runs from {array.min()} to {array.max()}, and the model "
            f"knows 0 to {spec.vocabulary - 1}; encode the data with the model's own vocabulary"
        )
    return array


def _check_lengths(card: Card, named: Mapping[str, Array]) -> None:
    lengths: dict[str, int] = {}
    for spec in (spec for spec in card.inputs if spec.name in named):
        for dim, length in zip(spec.shape, np.shape(named[spec.name]), strict=False):
            if isinstance(dim, str) and lengths.setdefault(dim, length) != length:
                raise MismatchError(
                    f"the dataset's {spec.name} has a {dim} of {length}, and an input before it "
                    f"of {lengths[dim]}; pad them to one length"
                )
