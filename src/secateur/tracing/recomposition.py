"""Undoes `run_decompositions`, so that a core-ATen program has layers again.

Without this its linears would be matrix products and its norms private operators, which could be
neither pruned nor trained.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from secateur.model import operators
from secateur.model.graph import Graph, Node, Stored, Value, leaves, map_leaves

# Operators whose first result is the whole result of a public one, with these fixed arguments.
_PUBLIC: dict[str, tuple[str, dict[str, Any]]] = {
    "_native_batch_norm_legit_no_training.default": (
        "batch_norm.default",
        {"training": False, "cudnn_enabled": True},
    ),
    "_native_batch_norm_legit.no_stats": (
        "batch_norm.default",
        {"running_mean": None, "running_var": None, "cudnn_enabled": True},
    ),
    "native_layer_norm.default": ("layer_norm.default", {}),
    "native_group_norm.default": ("group_norm.default", {}),
    "native_dropout.default": ("dropout.default", {"train": False}),
    "max_pool2d_with_indices.default": ("max_pool2d.default", {}),
    "max_pool3d_with_indices.default": ("max_pool3d.default", {}),
    "_adaptive_avg_pool2d.default": ("adaptive_avg_pool2d.default", {}),
    "_adaptive_avg_pool3d.default": ("adaptive_avg_pool3d.default", {}),
    "_softmax.default": ("softmax.int", {}),
    "_safe_softmax.default": ("softmax.int", {}),
    "_log_softmax.default": ("log_softmax.int", {}),
}


def recompose(graph: Graph, tensors: Mapping[str, Tensor]) -> Graph:
    """The raw graph in public operators. What it no longer needs is left in, as dead nodes."""
    references = leaves([[node.operands for node in graph.nodes], graph.output])
    several = {ref.name for ref in references if isinstance(ref, Value) and ref.item}
    done: dict[str, Node] = {}
    single: set[str] = set()

    def redirect(leaf: Any) -> Any:
        return Value(leaf.name) if isinstance(leaf, Value) and leaf.name in single else leaf

    for node in graph.nodes:
        node = replace(node, args=map_leaves(redirect, dict(node.args)))
        if node.op in _PUBLIC and node.name not in several:
            op, fixed = _PUBLIC[node.op]
            node = _call(node, op, num_groups=node.args.get("group"), **fixed)
            single.add(node.name)
        elif node.op == "convolution.default":
            node = _convolution(node, tensors)
        elif node.op in ("addmm.default", "mm.default"):
            node = _linear(node, done.get)
        elif node.op == "as_strided.default":
            node = _restrided(node, done.get)
        done[node.name] = node
    return replace(graph, nodes=tuple(done.values()), output=map_leaves(redirect, graph.output))


def _call(node: Node, op: str, **changes: Any) -> Node:
    """The node as a call of `op`, with those of its arguments that `op` takes."""
    offered = {**node.args, **changes}
    names = [argument.name for argument in operators.lookup(op)._schema.arguments]
    args = {name: offered[name] for name in names if name in offered}
    return replace(node, op=op, args=operators.bind(op, kwargs=args))


def _convolution(node: Node, tensors: Mapping[str, Tensor]) -> Node:
    weight = node["weight"]
    rank = tensors[weight.name].ndim - 2 if isinstance(weight, Stored) else len(node["stride"])
    if not node["transposed"]:
        return _call(node, f"conv{rank}d.default")
    return _call(node, f"conv_transpose{rank}d.{'default' if rank == 1 else 'input'}")


def _linear(node: Node, producer: Callable[[str], Node | None]) -> Node:
    """`bias + x @ weight.T`."""
    source = producer(node["mat2"].name) if isinstance(node["mat2"], Value) else None
    if source is None or not (source.op == "t.default" or source.args.get("dims") == [1, 0]):
        return node
    if source.kind not in ("t", "permute") or {node.args.get(k, 1) for k in ("alpha", "beta")} != {
        1
    }:
        return node
    inputs, bias = (node["mat1"], node["self"]) if node.kind == "addmm" else (node["self"], None)
    return _call(node, "linear.default", input=inputs, weight=source.operand, bias=bias)


def _restrided(node: Node, producer: Callable[[str], Node | None]) -> Node:
    """A global pool of a channels-last tensor ends by changing only the strides of its 1x1."""
    source = producer(node.operand.name) if isinstance(node.operand, Value) else None
    match node["size"], node["stride"]:
        case [_, width, 1, 1], [step, 1, _, _] if (
            step == width and source and source.kind == "mean"
        ):
            return _call(node, "reshape.default", shape=node["size"])
    return node
