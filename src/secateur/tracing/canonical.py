"""One spelling for each computation, however the graph was obtained.

A raw graph may hold `sym_size` calls, arithmetic on sizes (ops named `size.mul` and so on, with
the arguments `a` and `b`), assertions, in-place operators and dead code. A canonical one has
none of these, apart from the in-place operators whose effect is seen through a view.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.dead_code import drop_dead_nodes, drop_unused_tensors
from secateur.model.execution import Interpreter, infer_shapes
from secateur.model.graph import Graph, Node, Stored, Value, leaves
from secateur.model.inputs import Inputs
from secateur.spec.errors import InvalidModelError
from secateur.tracing.sizes import fold_sizes

_CHECKS = ("_assert", "sym_constrain_range")

# The same computation under another name, with the leading arguments in the same order. A view
# becomes a reshape because it fails on the channels-last tensors that training prefers.
_SYNONYMS = {
    "view.default": "reshape.default",
    "_unsafe_view.default": "reshape.default",
    "view_as.default": "reshape_as.default",
    "lift_fresh_copy.default": "clone.default",
    "unsafe_split.Tensor": "split.Tensor",
    "unsafe_chunk.default": "chunk.default",
}
# Uninitialised memory would show one job the leftovers of another.
_ZEROED = {
    "empty.memory_format": "zeros.default",
    "empty_like.default": "zeros_like.default",
    "new_empty.default": "new_zeros.default",
}


def canonicalise(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    inputs: Inputs,
    *,
    fixed_batch: bool = False,
    shorter: Inputs | None = None,
) -> Graph:
    """The canonical form of a raw graph that runs on `inputs`. Unused tensors leave its `roles`."""
    nodes = tuple(_respell(node) for node in graph.nodes if not node.kind.startswith(_CHECKS))
    graph = drop_dead_nodes(replace(graph, nodes=nodes))
    graph = fold_sizes(graph, tensors, inputs, fixed_batch=fixed_batch, shorter=shorter)
    if any(node.kind == "squeeze" for node in graph.nodes):
        shapes = infer_shapes(graph, tensors, inputs)
        graph = replace(graph, nodes=tuple(_pin_squeeze(node, shapes) for node in graph.nodes))
    return drop_unused_tensors(drop_dead_nodes(_functionalise(graph)))


def _respell(node: Node) -> Node:
    if op := _SYNONYMS.get(node.op):
        return replace(node, op=op, args=operators.bind(op, list(node.args.values())))
    if op := _ZEROED.get(node.op):
        args = {name: value for name, value in node.args.items() if name != "memory_format"}
        return replace(node, op=op, args=operators.bind(op, kwargs=args))
    return node


def _pin_squeeze(node: Node, shapes: Interpreter) -> Node:
    """Name the axes that go, or a batch of one, or a layer cut to one channel, would go too."""
    if node.kind != "squeeze":
        return node
    shape = shapes[node.operand].shape
    asked = leaves(node.args.get("dim", list(range(len(shape)))))
    dims = [dim for dim in asked if shape and shape[dim] == 1]
    return replace(node, op="squeeze.dims", args={"self": node.operand, "dim": dims})


def _functionalise(graph: Graph) -> Graph:
    """Make an in-place operator pure wherever nothing reads the old memory afterwards."""
    place = {node.name: index for index, node in enumerate(graph.nodes)}
    last_read = {name: place[users[-1].name] for name, users in graph.users.items() if users}
    last_read |= {value.name: len(place) for value in graph.outputs}
    # What each value is a view of, and the last node that reads that memory.
    memory: dict[str, Value | Stored] = {name: Value(name) for name in graph.inputs}
    read_until = {base: last_read.get(name, 0) for name, base in memory.items()}

    nodes = []
    for index, node in enumerate(graph.nodes):
        base: Value | Stored = Value(node.name)
        if _may_alias(node):
            base = memory[node.operand.name] if isinstance(node.operand, Value) else node.operand
        if operators.mutates(node):
            if isinstance(base, Stored):
                raise InvalidModelError(
                    f"the model changes its own tensor {base.name!r} while it runs in eval mode; "
                    "do that only in training mode"
                )
            pure = node.op.replace("_.", ".", 1)
            if read_until.get(base, 0) <= index and pure != node.op and operators.exists(pure):
                node = replace(node, op=pure, args=_rebind(node, pure))
                base = base if _may_alias(node) else Value(node.name)
            elif torch.Tag.inplace_view in operators.lookup(node.op).tags:
                raise InvalidModelError(
                    f"{node.scope or 'the forward'} changes the shape of a tensor that is still in "
                    f"use; write x = x.{node.kind[:-1]}(...) in place of x.{node.kind}(...)"
                )
        memory[node.name] = base
        read_until[base] = max(read_until.get(base, 0), last_read.get(node.name, 0))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _rebind(node: Node, op: str) -> dict[str, Any]:
    """The first argument goes by its place: it is `self` in `dropout_` and `input` in `dropout`."""
    first, *rest = node.args.items()
    return operators.bind(op, [first[1]], dict(rest))


def _may_alias(node: Node) -> bool:
    overload = operators.lookup(node.op)
    return isinstance(node.operand, Value | Stored) and (
        any(result.alias_info is not None for result in overload._schema.returns)
        or ("dropout" in node.kind and torch.Tag.maybe_aliasing_or_mutating in overload.tags)
    )
