"""A model's inputs as tensors: binding a call's arguments, valid examples, and padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from secateur.spec.models import Card, Input

Inputs = tuple[Tensor, ...]
"""One batch, in the order of `Card.signature`."""

SIDES = ("height", "width")
"""The names of an image's free dimensions."""


def bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
    """Arguments by place or by name. One tuple or dict may also hold them all."""
    if len(args) == 1 and not kwargs and isinstance(only := args[0], Mapping | tuple | list):
        args, kwargs = ((), only) if isinstance(only, Mapping) else (only, {})
    if len(args) + len(kwargs) == len(names) == 1:  # a lone input has lost its source's name
        return (*args, *kwargs.values())
    if len(args) > len(names) or {*kwargs} != {*names[len(args) :]}:
        raise TypeError(f"the model takes the inputs {', '.join(names)}, each once")
    return (*args, *(kwargs[name] for name in names[len(args) :]))


def placeholders(card: Card, batch: int, **dims: int) -> Inputs:
    """Meta tensors, which have shapes and types but no memory."""
    return tuple(
        torch.empty(card.shape_of(each, batch, **dims), dtype=dtype_of(each), device="meta")
        for each in card.signature
    )


def examples(card: Card, batch: int, **dims: int) -> Inputs:
    """Random valid inputs, the same every time. In a mask, every second sample is padded."""
    generator = torch.Generator().manual_seed(0)

    def draw(spec: Input) -> Tensor:
        shape = card.shape_of(spec, batch, **dims)
        if spec.mask:
            real = torch.ones(shape, dtype=torch.bool)
            real[1::2, shape[1] - shape[1] // 3 :] = False
            return real if spec.mask == "real" else ~real
        if spec.dtype == "float32":
            return torch.randn(shape, generator=generator)
        low, high = spec.values or (0, 0)
        return torch.randint(low, high + 1, shape, generator=generator)

    return tuple(draw(each).to(dtype_of(each)) for each in card.signature)


def trials(card: Card) -> list[Inputs]:
    """The examples that another form of a model is checked on.

    Exporting sees a batch of two at the reference sizes, and treats a batch of one as special.
    """
    shorter = {name: max(size - 1, 2) for name, size in card.dims.items()}
    return [examples(card, 1), examples(card, 3, **shorter | resized(card, 1, 2))]


def resized(card: Card, taller: int, wider: int) -> dict[str, int]:
    """A free height and width, so many of the model's steps above their reference sizes."""
    moves = zip(SIDES, (taller, wider), strict=True)
    return {side: card.dims[side] + n * card.size_step for side, n in moves if side in card.dims}


def dtype_of(spec: Input) -> torch.dtype:
    return getattr(torch, spec.dtype)


def with_batch(inputs: Inputs, batch: int) -> Inputs:
    """The samples repeated, or cut off, to fill a batch."""
    return tuple(x[torch.arange(batch, device=x.device) % len(x)] for x in inputs)


def channels_last(inputs: Inputs) -> Inputs:
    """Images in the layout that convolutions run fastest in."""
    return tuple(
        x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs
    )


def real_positions(
    mask: Tensor | None, shape: Sequence[int], reference: Sequence[int], channel_axis: int = -1
) -> Tensor | None:
    """A (batch, sequence) mask laid over an activation, with length 1 on its channel axis.

    None where the activation has no sequence axis. `reference` is its shape at a batch of two,
    which tells the batch axis from a sequence of the same length.
    """
    if mask is None or len(shape) < 2:
        return None
    batch, length = mask.shape
    sizes = [1 if axis == channel_axis % len(shape) else n for axis, n in enumerate(shape)]
    rest = [1] * (len(shape) - 2)
    if reference[0] == 2 and sizes[1] == length:
        laid = mask.reshape(batch, length, *rest)
    elif reference[0] == 2 and length in sizes[2:]:  # behind heads, or a convolution's channels
        laid = mask.reshape(batch, length, *rest).movedim(1, sizes.index(length, 2))
    elif reference[1] == 2 and sizes[:2] == [length, batch]:
        laid = mask.T.reshape(length, batch, *rest)
    elif reference[0] > 2 and sizes[0] == batch * length:
        laid = mask.reshape(-1, 1, *rest)
    else:
        return None
    return laid.expand(sizes)
