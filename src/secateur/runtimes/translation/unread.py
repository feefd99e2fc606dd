"""Leaves out the positions that no output reads.

A transformer's classifier reads one token of its last layer. That layer needs every token's keys
and values, but only this token's query, projection and MLP: about a sixth of its work.
"""

from math import prod
from typing import Any, NamedTuple

import torch

from secateur.model import operators
from secateur.model.editing import GraphEditor
from secateur.model.graph import Node, Stored, Value
from secateur.model.module import Model

_KEEP_POSITIONS = ("dropout", "contiguous", "to", "fake_quantize_per_tensor_affine")


class Position(NamedTuple):
    axis: int
    """Counted from the end, as broadcasting aligns axes."""
    place: int


Reads = dict[str, int]
"""For the arguments of which one position is enough, its axis."""


def without_unread_positions(model: Model) -> Model:
    """The same function, with each value that is read at one position computed only there."""
    narrowed = _plan(model)
    if not any(model.graph.by_name[name].kind == "linear" for name in narrowed):
        return model
    editor = GraphEditor(model)
    for node in model.graph.nodes:
        if node.kind == "select" and node.operand.name in narrowed:
            node = node.with_args(index=0)
        elif node.name in narrowed:
            (axis, index), reads = narrowed[node.name]
            for argument, along in reads.items():
                ref = node[argument]
                if not (isinstance(ref, Value) and ref.name in narrowed):
                    piece = editor.call("slice.Tensor", ref, along, index, index + 1)
                    node = node.with_args(**{argument: piece})
            if node.kind == "reshape":
                shape = [*node["shape"]]
                shape[axis] = 1
                node = node.with_args(shape=shape)
        editor.append(node)
    return editor.finish()


def _plan(model: Model) -> dict[str, tuple[Position, Reads]]:
    """The nodes to narrow, found from the outputs backward."""
    graph = model.graph
    if any(map(operators.mutates, graph.nodes)):
        return {}
    # For each value, the positions that its readers need. None stands for all.
    needs: dict[str, set[Position | None]] = {value.name: {None} for value in graph.outputs}
    narrowed = {}
    for node in reversed(graph.nodes):
        position, *others = needs.get(node.name, {None})
        reads: Reads = {}
        if node.kind == "select" and isinstance(node["index"], int) and node["index"] >= 0:
            rank = model.shapes[node.operand].ndim
            reads = {"self": node["dim"] % rank - rank}
            position = Position(reads["self"], node["index"])
        elif position and not others and node.name in graph.activations:
            reads = _reads(model, node, position.axis)
            if reads:
                narrowed[node.name] = (position, reads)
        for argument, value in node.args.items():
            need = (
                position._replace(axis=reads[argument]) if position and argument in reads else None
            )
            for ref in value if isinstance(value, list) else [value]:
                if isinstance(ref, Value):
                    needs.setdefault(ref.name, set()).add(need)
    return narrowed


def _reads(model: Model, node: Node, axis: int) -> Reads:
    """What one position on this axis of the result needs. Empty if it may need everything."""
    result, first = model.shapes.values[node.name], next(iter(node.args))
    if not isinstance(result, torch.Tensor):
        return {}

    def spanning(*arguments: str) -> Reads:
        """Those of the arguments that are not broadcast along the axis."""
        tensors = {name: _shape(model, node[name]) for name in arguments}
        return {name: axis for name, n in tensors.items() if len(n) >= -axis and n[axis] > 1}

    match node.kind:
        case "linear" if axis < -1:
            return {first: axis}
        case "layer_norm" if axis < -len(node["normalized_shape"]):
            return {first: axis}
        case "softmax" | "slice" if axis % result.ndim != node["dim"] % result.ndim:
            return {first: axis}
        case "matmul" if axis == -2 and len(_shape(model, node["other"])) > 1:
            return spanning(first)
        case "scaled_dot_product_attention" if axis == -2 and not node["is_causal"]:
            return spanning("query", "attn_mask")
        case "permute":
            return {first: node["dims"][axis] % result.ndim - result.ndim}
        case "transpose":
            one, other = (node[dim] % result.ndim - result.ndim for dim in ("dim0", "dim1"))
            return {first: {one: other, other: one}.get(axis, axis)}
        case "reshape":
            old, new = _shape(model, node.operand), result.shape
            same = (a for a in range(-len(old), 0) if old[a] == new[axis])
            return next(({first: a} for a in same if prod(old[:a]) == prod(new[:axis])), {})
    if node.kind in _KEEP_POSITIONS:
        return {first: axis}
    return spanning(*node.args) if torch.Tag.pointwise in operators.lookup(node.op).tags else {}


def _shape(model: Model, argument: Any) -> tuple[int, ...]:
    return model.shapes[argument].shape if isinstance(argument, Value | Stored) else ()
