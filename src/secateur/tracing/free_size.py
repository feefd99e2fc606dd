"""`free_size`: whether a graph follows its images' height and width, and in what steps.

Export traces one path through the forward, and what it assumed of the sizes on the way is not in
the graph. So the graph is tried at other sizes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from math import gcd
from typing import Any

from torch import Tensor

from secateur.model.comparison import difference, outputs
from secateur.model.execution import infer_shapes
from secateur.model.inputs import SIDES, examples, placeholders, resized
from secateur.model.module import Model
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card

_LARGEST_STEP = 256
_MOVES = ((1, 2), (2, 3), (3, 1))
"""Steps added to the height and the width. Each side meets every remainder of two and of four."""


def image_axes(tensors: Mapping[str, Tensor]) -> dict[str, dict[int, str]]:
    """The last two axes of the first image, and of each input of the same height and width."""
    images = {name: x.shape[2:] for name, x in tensors.items() if x.ndim == 4}
    if not images:
        raise InvalidRequestError(
            "free_size: it frees an image's height and width, and this model has no input of "
            "shape (batch, channels, height, width); leave it out"
        )
    first = next(iter(images.values()))
    return {name: dict(enumerate(SIDES, 2)) for name, sides in images.items() if sides == first}


def cannot_free(reason: str) -> InvalidModelError:
    return InvalidModelError(
        f"free_size: {reason}. Without `free_size`, the model is made for one size"
    )


def with_size_step(model: Model, source: Callable[..., Any] | None) -> Card:
    """The card with the least step in which the model runs, once it agrees with its `source`."""
    cards = (model.card.model_copy(update={"size_step": step}) for step in _steps(model.card))
    failure = None
    for card in cards:
        try:
            # A few pixels more may vanish in the strides, so it is also tried at about double.
            double = [-(-card.dims[side] // card.size_step) for side in SIDES]
            for move in (*_MOVES, double):
                sides = resized(card, *move)
                infer_shapes(model.graph, model.tensors(), placeholders(card, 2, **sides))
        except InvalidModelError as error:
            failure = failure or error
            continue
        if source is not None:
            for move in _MOVES:
                _compare(model, source, resized(card, *move))
        return card
    raise cannot_free(str(failure))


def _steps(card: Card) -> Iterator[int]:
    """Strides are powers of two, and a patch divides the image."""
    common = gcd(*(card.dims[side] for side in SIDES))
    return (n for n in range(1, _LARGEST_STEP + 1) if common % n == 0 or n.bit_count() == 1)


def _compare(model: Model, source: Callable[..., Any], sides: dict[str, int]) -> None:
    inputs, expected = examples(model.card, 1, **sides), None
    with suppress(Exception):  # it may insist on sizes that its layers do not need
        expected = outputs(source, inputs)
    if expected and (problem := difference(expected, outputs(model, inputs))):
        raise cannot_free(
            "at {height}x{width} the graph is not the module".format(**sides)
            + f" ({problem}); keep the forward free of branches on the size"
        )
