"""Operators that give the same elements another shape or order, or repeat them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import torch

from secateur.channels.labels import Axis
from secateur.channels.rules.elementwise import family, opaque
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.model.execution import Interpreter
from secateur.model.graph import Node


def permutation(t: Tracer, node: Node) -> Axes:
    """Run the operator on a tensor whose axis i has length i + 2, and see where each lands."""
    axes = t.axes(node.operand)
    probe = torch.empty([dim + 2 for dim in range(len(axes))], device="meta")
    env = Interpreter({}, lambda _: probe, {}, probe.device)
    moved = env.call(node.with_args(self=probe))
    return tuple(axes[length - 2] for length in moved.shape)


def reshape(t: Tracer, node: Node) -> Axes | list[Axes]:
    before, shape = t.axes(node.operand), t.result_shape(node)
    if 0 in shape:
        return opaque(t, node)
    long = iter(_regroup(t, node, [a for a in before if len(a) > 1], [n for n in shape if n > 1]))
    after = tuple(next(long) if size > 1 else t.labels.new(1) for size in shape)
    if node.kind == "reshape":
        t.resize(node, "shape", after)
    elif node.kind == "unflatten":
        start = node["dim"] % len(before)
        t.resize(node, "sizes", after[start : start + len(node["sizes"])])
    elif node.kind == "reshape_as":
        t.broadcast(after, t.axes(node["other"]))
    return after


def _regroup(t: Tracer, node: Node, axes: list[Axis], shape: list[int]) -> Iterator[Axis]:
    """Labels for `shape`, taking in turn the shortest runs of axes that hold as many elements."""
    while axes:
        old, new = [axes.pop(0)], [shape.pop(0)]
        while (size := prod(map(len, old))) != prod(new):
            if size < prod(new):
                old.append(axes.pop(0))
            else:
                new.append(shape.pop(0))
        flat = old[0] if len(old) == 1 else t.labels.new(size)
        parts = (flat,) if len(new) == 1 else t.fresh(new)
        for side in (old, parts):
            if len(side) > 1:
                t.labels.fold(flat, side, t.place(node))
        yield from parts


def squeeze(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    asked = node.args.get("dim", range(len(axes)))
    asked = [asked] if isinstance(asked, int) else asked
    gone = [dim % len(axes) for dim in asked if axes and len(axes[dim]) == 1]
    if len(gone) < len(asked):  # an axis that is cut down to one channel must not go as well
        exact = replace(node, op="squeeze.dims", args={"self": node.operand, "dim": gone})
        t.rewrites[node.name] = lambda _: exact
    return tuple(axis for dim, axis in enumerate(axes) if dim not in gone)


def expand(t: Tracer, node: Node) -> Axes:
    if node.kind == "expand_as":
        return t.broadcast(t.axes(node.operand), t.axes(node["other"]))
    axes = t.broadcast(t.axes(node.operand), t.fresh(t.result_shape(node)))
    t.resize(node, "size", axes)
    return axes


def repeat(t: Tracer, node: Node) -> Axes:
    shape = t.result_shape(node)
    axes: Sequence[Axis] = t.axes(node.operand)
    axes = [*t.fresh([1] * (len(shape) - len(axes))), *axes]
    return tuple(np.tile(axis, size // len(axis)) for axis, size in zip(axes, shape, strict=True))


def repeat_interleave(t: Tracer, node: Node) -> Axes | list[Axes]:
    if node["dim"] is None or not isinstance(node["repeats"], int):
        return opaque(t, node)
    axes = list(t.axes(node.operand))
    axes[node["dim"]] = np.repeat(axes[node["dim"]], node["repeats"])
    t.rewrites[node.name] = lambda _: node.with_args(output_size=None)
    return tuple(axes)


def flip(t: Tracer, node: Node) -> Axes:
    axes = list(t.axes(node.operand))
    for dim in node["dims"]:
        axes[dim] = axes[dim][::-1]
    return tuple(axes)


def roll(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    t.pin([axes[dim] for dim in node["dims"]] or axes, t.blame(node, "shifts them"))
    return axes


RULES: dict[str, Rule] = {
    **family(permutation, "permute transpose t swapaxes swapdims movedim moveaxis numpy_T mT"),
    **family(reshape, "reshape reshape_as flatten unflatten unsqueeze"),
    **family(expand, "expand expand_as broadcast_to"),
    **family(repeat, "repeat tile"),
    "repeat_interleave.self_int": repeat_interleave,
    "squeeze": squeeze,
    "flip": flip,
    "roll": roll,
}
