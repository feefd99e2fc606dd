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
from secateur.model.execution import Interpreter, infer_shapes
from secateur.model.graph import (
    SIZE_ARITHMETIC,
    Graph,
    Node,
    Size,
    Stored,
    Value,
    batch_term,
    leaves,
    map_leaves,
)
from secateur.model.inputs import Inputs, with_batch
from secateur.model.limits import MAX_SIZE_TERMS, check_limit
from secateur.spec.errors import InvalidModelError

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


def canonicalise(graph: Graph, tensors: Mapping[str, Tensor], inputs: Inputs) -> Graph:
    """The canonical form of a raw graph that runs on `inputs`. Unused tensors leave its `roles`."""
    nodes = tuple(_respell(node) for node in graph.nodes if not node.kind.startswith(_CHECKS))
    graph = _drop_dead_nodes(replace(graph, nodes=nodes))
    graph = _fold_sizes(graph, tensors, inputs)
    if any(node.kind == "squeeze" for node in graph.nodes):
        shapes = infer_shapes(graph, tensors, inputs)
        graph = replace(graph, nodes=tuple(_pin_squeeze(node, shapes) for node in graph.nodes))
    return drop_unused_tensors(_drop_dead_nodes(_functionalise(graph)))


def drop_unused_tensors(graph: Graph) -> Graph:
    used = {ref.name for node in graph.nodes for ref in node.operands if isinstance(ref, Stored)}
    # A batch norm counts its batches only in training, which a captured graph does not show.
    used |= {
        name.removesuffix("running_mean") + "num_batches_tracked"
        for name in used
        if name.endswith("running_mean")
    }
    return replace(
        graph,
        roles={name: role for name, role in graph.roles.items() if name in used},
        aliases={alias: name for alias, name in graph.aliases.items() if name in used},
    )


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


def _is_size(node: Node) -> bool:
    return node.kind in ("size", "sym_size", "sym_numel")


def _drop_dead_nodes(graph: Graph) -> Graph:
    needed = {value.name for value in graph.outputs}
    kept = []
    for node in reversed(graph.nodes):
        if node.name in needed or (not _is_size(node) and operators.mutates(node)):
            needed.update(node.sources)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _fold_sizes(graph: Graph, tensors: Mapping[str, Tensor], inputs: Inputs) -> Graph:
    """Replace the nodes that compute sizes by numbers and `Size` expressions."""
    if not any(map(_is_size, graph.nodes)):
        return graph
    two, three, seven = (
        infer_shapes(graph, tensors, with_batch(inputs, batch), _call_or_measure).values
        for batch in (2, 3, 7)
    )
    sizes: dict[str, int | Size] = {}

    def fold(leaf: Any) -> Any:
        return sizes.get(leaf.name, leaf) if isinstance(leaf, Value) else leaf

    for node in filter(_is_size, graph.nodes):
        scale = three[node.name] - two[node.name]
        offset = two[node.name] - 2 * scale
        if seven[node.name] != 7 * scale + offset:
            raise InvalidModelError(
                f"a size in {node.scope or 'the forward'} is not proportional to the "
                "batch; treat each input of a batch on its own"
            )
        args = tuple(map(fold, node.args.values()))
        size: int | Size = offset
        if node.kind == "sym_size" and args[0] in map(Value, graph.inputs):
            size = Size("dim", (args[0].name, args[1]))
        elif node.kind == "size" and any(isinstance(arg, Size) for arg in args):
            size = Size(node.op.removeprefix("size."), args)
            check_limit("terms in a size", size.terms, MAX_SIZE_TERMS)
        elif scale:  # export gives nearly all sizes in terms of the inputs; these go by the batch
            size = batch_term(graph.inputs[0], scale, offset)
        sizes[node.name] = size

    nodes = tuple(
        replace(node, args=map_leaves(fold, dict(node.args)))
        for node in graph.nodes
        if node.name not in sizes
    )
    output = map_leaves(fold, graph.output)
    if not all(leaf is None or isinstance(leaf, Value) for leaf in leaves(output)):
        raise InvalidModelError("the model returns a size; return only tensors")
    return replace(graph, nodes=nodes, output=output)


def _call_or_measure(env: Interpreter, node: Node) -> Any:
    if not _is_size(node):
        return env.call(node)
    args = env[list(node.args.values())]
    if node.kind == "sym_size":
        return args[0].shape[args[1]]
    if node.kind == "sym_numel":
        return args[0].numel()
    arithmetic = SIZE_ARITHMETIC.get(node.op.removeprefix("size."))
    if arithmetic is None or not all(isinstance(arg, int) for arg in args):
        raise InvalidModelError(
            f"{node.scope or 'the forward'} computes with a free size by {node.op}; "
            "use it only in shapes"
        )
    return arithmetic(*args)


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
