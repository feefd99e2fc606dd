"""`free_size`: whether a graph follows its images' height and width, and in what steps.

Export traces one path through the forward, and what it assumed of the sizes on the way is not in
the graph. So the graph is tried at other sizes.
"""

from collections.abc import Callable, Iterator, Mapping
from math import gcd
from typing import Any

from torch import Tensor

from secateur.model.comparison import difference, outputs
from secateur.model.execution import infer_shapes
from secateur.model.inputs import SIDES, Inputs, examples, placeholders, resized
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


def free_sides(card: Card) -> list[str]:
    return [side for side in SIDES if side in card.dims]


def with_size_step(
    model: Model, source: Callable[..., Any] | None, *, batch: int = 1, fitted: bool = False
) -> Card:
    """The card with the least step in which the model runs, once it agrees with its `source`.

    Sizes that were `fitted` to two probes round as the source's do only in larger steps.
    """
    cards = (model.card.model_copy(update={"size_step": step}) for step in _steps(model.card))
    failure = None
    for card in cards:
        try:
            # A few pixels more may vanish in the strides, so it is also tried at about double.
            double = [-(-card.dims.get(side, 0) // card.size_step) for side in SIDES]
            for move in (*_MOVES, double):
                sides = resized(card, *move)
                infer_shapes(model.graph, model.tensors(), placeholders(card, 2, **sides))
        except InvalidModelError as error:
            failure = failure or str(error)
            continue
        # One step short of a multiple of every stride, rounding up and down always differ.
        moves = (*_MOVES, *[[n - 1 for n in double]] * fitted) if source else ()
        problems = (
            _mismatch(model, source, examples(card, batch, **resized(card, *move)), fitted)
            for move in moves
        )
        if (problem := next(filter(None, problems), None)) is None:
            return card
        if not fitted:
            raise cannot_free(f"{problem}; keep the forward free of branches on the size")
        failure = failure or problem
    raise cannot_free(str(failure))


def _steps(card: Card) -> Iterator[int]:
    """Strides are powers of two, and a patch divides the image."""
    common = gcd(*(card.dims[side] for side in free_sides(card)))
    return (n for n in range(1, _LARGEST_STEP + 1) if common % n == 0 or n.bit_count() == 1)


def _mismatch(model: Model, source: Any, inputs: Inputs, must_run: bool) -> str | None:
    size = "x".join(map(str, inputs[model.card.main_input].shape[2:]))
    try:
        expected = outputs(source, inputs)
    except Exception:  # a module may insist on sizes that its layers do not need
        return f"it does not run at {size}" if must_run else None
    problem = difference(expected, outputs(model, inputs))
    return problem and f"at {size} the graph is not the module ({problem})"
