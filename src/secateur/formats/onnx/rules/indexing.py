"""Joining, padding, splitting and picking."""

from math import prod
from typing import Any

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Ref, Rule, require
from secateur.formats.onnx.rules.elementwise import cast
from secateur.formats.onnx.rules.reshaping import for_each_sample
from secateur.formats.onnx.rules.windows import last_axis_first
from secateur.model.graph import Size, Stored
from secateur.model.limits import MAX_PIECES, check_limit

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_FAR = 2**31 - 1
"""Exporters spell "to the end" as the largest number of some type."""


def concatenate(g: GraphBuilder, op: Op) -> Any:
    pieces, axis = op.inputs, op["axis"] % g.rank(op.x)
    if len(pieces) == 1:
        return op.x
    if axis and g.dtype(op.x).is_floating_point and not all(isinstance(p, Stored) for p in pieces):
        pieces = [for_each_sample(g, piece) for piece in pieces]
    return g.call("cat", pieces, axis)


def pad(g: GraphBuilder, op: Op) -> Any:
    rank, pads = g.rank(op.x), g.numbers(op["pads"])
    if not any(pads):
        return op.x
    axes = g.fixed(op["axes"]) or range(rank)
    before, after = [0] * rank, [0] * rank
    for place, axis in enumerate(axes):
        before[axis], after[axis] = pads[place], pads[len(axes) + place]
    margins, mode = last_axis_first(before, after), _PAD_MODES[op["mode"]]
    if mode == "constant":
        values = g.fixed(op["constant_value"])
        return g.call("pad", op.x, margins, mode, float(values[0]) if values else None)
    margins += [0] * (2 * (rank - 2) - len(margins))  # ATen wants every spatial axis
    require(len(margins) < 2 * rank and rank <= 5, f"{op['mode']} padding of its first axis")
    return g.call("pad", op.x, margins, mode)


def split(g: GraphBuilder, op: Op) -> Any:
    if sizes := g.numbers(op["split"]):
        return tuple(g.call("split_with_sizes", op.x, sizes, op["axis"]))
    return tuple(g.call("chunk", op.x, op.outputs, op["axis"]))


def split_to_sequence(g: GraphBuilder, op: Op) -> Any:
    axis, sizes = op["axis"], op["split"]
    if sizes is not None and g.rank(sizes):
        return g.call("split_with_sizes", op.x, g.numbers(sizes), axis)
    (size,) = g.fixed(sizes) or [1]
    check_limit("pieces from one split", g.shape(op.x)[axis] // size, MAX_PIECES)
    if sizes is None and not op["keepdims"]:
        return g.call("unbind.int", op.x, axis)
    return g.call("split.Tensor", op.x, size, axis)


def take_ranges(g: GraphBuilder, op: Op) -> Any:
    x, starts, ends = op.x, g.numbers(op["starts"]), g.numbers(op["ends"])
    axes = g.fixed(op["axes"]) or range(len(starts))
    steps = g.fixed(op["steps"]) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:  # position p is position -1 - p of the flipped axis
            require(Size not in (type(start), type(end)), "a reversed range of a free size")
            x, start, end, step = g.call("flip", x, [axis]), -1 - start, -1 - end, -step
        to_the_end = isinstance(end, int) and end >= _FAR
        if not (start == 0 and to_the_end and step == 1):
            x = g.call("slice.Tensor", x, axis, start, None if to_the_end else end, step)
    return x


def gather(g: GraphBuilder, op: Op) -> Any:
    x, indices = op.inputs
    axis = op["axis"] % g.rank(x)
    if not isinstance(indices, Stored):
        if isinstance(x, Stored) and (axis, g.rank(x), g.dtype(x)) == (0, 2, torch.float32):
            return g.call("embedding", x, indices)
    elif not g.rank(indices):
        return g.call("select.int", x, axis, g.number(indices))
    elif _is_range(places := g.tensors[indices.name], g.shape(x)[axis]):
        return g.call("slice.Tensor", x, axis, int(places[0]), int(places[-1]) + 1)
    return g.call("index.Tensor", x, [*[None] * axis, cast(g, indices, torch.int64)])


def _is_range(places: torch.Tensor, length: int) -> bool:
    if places.ndim != 1 or not len(places):
        return False
    return bool((places.diff() == 1).all() and 0 <= places[0] <= places[-1] < length)


def gather_elements(g: GraphBuilder, op: Op) -> Any:
    return g.call("gather", op.x, op["axis"], _from_zero(g, op))


def scatter_elements(g: GraphBuilder, op: Op) -> Any:
    args = (op.x, op["axis"], _from_zero(g, op), op["updates"])
    if op["reduction"] in (None, "none"):
        return g.call("scatter.src", *args)
    reduce = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(op["reduction"])
    require(reduce, f"the reduction {op['reduction']!r:.20}")
    return g.call("scatter_reduce.two", *args, reduce)


def gather_nd(g: GraphBuilder, op: Op) -> Any:
    require(not op["batch_dims"], "batch dimensions")
    return g.call("index.Tensor", op.x, _coordinates(g, op["indices"]))


def scatter_nd(g: GraphBuilder, op: Op) -> Any:
    require(op["reduction"] in (None, "none", "add"), f"the reduction {op['reduction']!r:.20}")
    if (assigned := _assign_range(g, op)) is not None:
        return assigned
    coordinates = _coordinates(g, op["indices"])
    return g.call("index_put", op.x, coordinates, op["updates"], op["reduction"] == "add")


def _assign_range(g: GraphBuilder, op: Op) -> Any:
    """`x[..., a:b] = updates` as a concatenation, if that is what a ScatterND spells.

    Older YOLOs decode their boxes so. The indices have the batch written into them, and the
    concatenation has not.
    """
    x, indices, updates = op.inputs
    if op["reduction"] == "add" or not isinstance(indices, Stored) or g.rank(x) != g.rank(updates):
        return None
    places, whole, part = g.tensors[indices.name], g.shape(x), g.shape(updates)
    axes = [axis for axis, length in enumerate(whole) if part[axis] != length]
    if len(axes) != 1 or not prod(part) or not axes[0] < places.shape[-1] == places.ndim - 1:
        return None
    (axis,) = axes
    start = int(places[..., axis].min())
    ranges = [torch.arange(n) + start * (i == axis) for i, n in enumerate(places.shape[:-1])]
    if start < 0 or not torch.equal(places, torch.stack(torch.meshgrid(ranges, indexing="ij"), -1)):
        return None
    head = g.call("slice.Tensor", x, axis, 0, start)
    tail = g.call("slice.Tensor", x, axis, start + part[axis])
    return g.call("cat", [piece for piece in (head, updates, tail) if g.shape(piece)[axis]], axis)


def _coordinates(g: GraphBuilder, indices: Ref) -> list[Ref]:
    require(g.shape(indices)[-1] <= 8, "more coordinates than a tensor has axes")
    return g.call("unbind.int", cast(g, indices, torch.int64), -1)


def _from_zero(g: GraphBuilder, op: Op) -> Any:
    """The indices with none counted from the end, which ATen's gather does not allow."""
    indices = cast(g, op["indices"], torch.int64)
    return g.call("remainder.Scalar", indices, g.sizes(op.x)[op["axis"]])


RULES: dict[str, Rule] = {
    "Concat": concatenate,
    "Pad": pad,
    "Split": split,
    "Slice": take_ranges,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "SplitToSequence": split_to_sequence,
    "SequenceConstruct": lambda g, op: op.inputs,
    "SequenceAt": lambda g, op: op.x[g.fixed(op["position"])[0]],
    "ConcatFromSequence": lambda g, op: g.call(
        "stack" if op["new_axis"] else "cat", op.x, op["axis"]
    ),
}
