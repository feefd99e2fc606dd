"""Joining, padding, splitting and picking."""

from dataclasses import replace

import numpy as np

from secateur.channels.labels import Axis
from secateur.channels.rules.elementwise import family, opaque
from secateur.channels.tracer import Axes, Kept, Rule, Tracer
from secateur.model.graph import Node, Size, Value


def concatenate(t: Tracer, node: Node) -> Axes:
    rank = len(t.result_shape(node))
    pieces = [axes for axes in map(t.axes, node["tensors"]) if len(axes) == rank]
    dim = node["dim"] % rank
    rest = t.broadcast(*(_without(axes, dim) for axes in pieces))
    return _insert(rest, dim, np.concatenate([axes[dim] for axes in pieces]))


def stack(t: Tracer, node: Node) -> Axes:
    rest = t.broadcast(*map(t.axes, node["tensors"]))
    (new,) = t.pinned([len(node["tensors"])], t.blame(node, "takes one from each operand"))
    return _insert(rest, node["dim"] % (len(rest) + 1), new)


def pad(t: Tracer, node: Node) -> Axes:
    """Constant padding adds channels of its own, which may be cut like any others."""
    axes, shape = list(t.axes(node.operand)), t.result_shape(node)
    margins: list[Axis | int] = list(node["pad"])
    for pair in range(len(margins) // 2):
        dim, amounts = -1 - pair, node["pad"][2 * pair : 2 * pair + 2]
        if node.args.get("mode", "constant") == "constant" and _are_counts(amounts):
            before, after = margins[2 * pair : 2 * pair + 2] = t.fresh(amounts)
            axes[dim] = np.concatenate([before, axes[dim], after])
        elif any(amounts):
            axes[dim] = _lose_track(t, node, axes[dim], shape[dim])
    t.rewrites[node.name] = lambda kept: node.with_args(
        pad=[kept(margin) if isinstance(margin, np.ndarray) else margin for margin in margins]
    )
    return tuple(axes)


def split(t: Tracer, node: Node) -> list[Axes]:
    """Any way of splitting becomes explicit sizes, so that the pieces may shrink unequally."""
    axes = t.axes(node.operand)
    dim = node["dim"] % len(axes)
    sizes = [piece.shape[dim] for piece in t.model.shapes[Value(node.name)]]
    pieces = np.split(axes[dim], np.cumsum(sizes)[:-1])

    def rewrite(kept: Kept) -> Node:
        if kept(axes[dim]) == len(axes[dim]):
            return node
        args = {"self": node.operand, "split_sizes": list(map(kept, pieces)), "dim": dim}
        return replace(node, op="split_with_sizes.default", args=args)

    t.rewrites[node.name] = rewrite
    return [_replace(axes, dim, piece) for piece in pieces]


def take_range(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    dim = node["dim"] % len(axes)
    axis, length = axes[dim], t.result_shape(node)[dim]
    if node.args.get("step", 1) != 1 or any(isinstance(a, Size) for a in node.args.values()):
        return _replace(axes, dim, _lose_track(t, node, axis, length))
    start = slice(node["start"], None).indices(len(axis))[0]
    skipped, taken = axis[:start], axis[start : start + length]

    def rewrite(kept: Kept) -> Node:
        if kept(axis) == len(axis):
            return node
        if node.kind == "narrow":
            return node.with_args(start=kept(skipped), length=kept(taken))
        return node.with_args(start=kept(skipped), end=kept(skipped) + kept(taken))

    t.rewrites[node.name] = rewrite
    return _replace(axes, dim, taken)


def select(t: Tracer, node: Node) -> Axes | list[Axes]:
    axes = t.axes(node.operand)
    dim = node["dim"] % len(axes)
    t.pin([axes[dim]], t.blame(node, "picks them by number"))
    rest = _without(axes, dim)
    return [rest] * len(axes[dim]) if node.kind == "unbind" else rest


def lookup(t: Tracer, node: Node) -> Axes | list[Axes]:
    """Indexing by tensors, as in a table of position biases. The other axes pass through."""
    axes, shape = t.axes(node.operand), t.result_shape(node)
    if node.kind == "index":
        dims = [dim for dim, index in enumerate(node["indices"]) if index is not None]
    else:
        dims = [node.args.get("dim", 0) % len(axes)]
    if dims != list(range(dims[0], dims[-1] + 1)):
        return opaque(t, node)
    before, after = axes[: dims[0]], axes[dims[-1] + 1 :]
    reason = t.blame(node, "picks them by number")
    t.pin([axes[dim] for dim in dims], reason)
    for index in node.operands[1:]:
        t.pin(t.axes(index), reason)
    return before + t.pinned(shape[len(before) : len(shape) - len(after)], reason) + after


def slide(t: Tracer, node: Node) -> Axes:
    axes, shape = t.axes(node.operand), t.result_shape(node)
    dim = node["dimension"] % len(axes)
    windows = _replace(axes, dim, _lose_track(t, node, axes[dim], shape[dim]))
    return windows + t.pinned(shape[-1:], t.blame(node, "treats them as positions"))


def _are_counts(amounts: list[object]) -> bool:
    return all(isinstance(amount, int) and amount >= 0 for amount in amounts)


def _lose_track(t: Tracer, node: Node, axis: Axis, length: int) -> Axis:
    reason = t.blame(node, "treats them as positions")
    t.pin([axis], reason)
    return t.pinned([length], reason)[0]


def _without(axes: Axes, dim: int) -> Axes:
    return axes[:dim] + axes[dim + 1 :]


def _insert(axes: Axes, dim: int, axis: Axis) -> Axes:
    return (*axes[:dim], axis, *axes[dim:])


def _replace(axes: Axes, dim: int, axis: Axis) -> Axes:
    return _insert(_without(axes, dim), dim, axis)


RULES: dict[str, Rule] = {
    **family(concatenate, "cat concat concatenate"),
    **family(pad, "pad constant_pad_nd"),
    **family(split, "split split_with_sizes chunk tensor_split.sections tensor_split.indices"),
    **family(take_range, "slice narrow.default"),
    **family(select, "select unbind"),
    **family(lookup, "index index_select embedding"),
    "stack": stack,
    "unfold": slide,
}
