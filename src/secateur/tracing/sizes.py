"""From a raw graph's arithmetic on sizes to numbers and `Size` expressions."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from secateur.model.dead_code import computes_size
from secateur.model.execution import Interpreter, infer_shapes
from secateur.model.graph import (
    SIZE_ARITHMETIC,
    Graph,
    Node,
    Size,
    Value,
    batch_term,
    leaves,
    map_leaves,
)
from secateur.model.inputs import Inputs, with_batch
from secateur.model.limits import MAX_SIZE_TERMS, check_limit
from secateur.spec.errors import InvalidModelError

_BATCHES = (2, 3, 7)
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "sym_int": math.trunc,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **SIZE_ARITHMETIC,
    **_ROUNDINGS,
    "neg": operator.neg,
    "truediv": operator.truediv,
    "sym_float": float,
}


@dataclass(frozen=True)
class _Ratio:
    """A fraction on its way to being rounded, as in `math.ceil(height / 8)`."""

    above: int | Size
    below: int | Size = 1

    @classmethod
    def of(cls, term: Any) -> "_Ratio":
        if isinstance(term, float):
            return cls(*Fraction(term).limit_denominator().as_integer_ratio())
        return term if isinstance(term, _Ratio) else cls(term)


def fold_sizes(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    inputs: Inputs,
    *,
    fixed_batch: bool,
    shorter: Inputs | None,
) -> Graph:
    """Replace the nodes that compute sizes by numbers and `Size` expressions.

    A graph whose batch was fixed midway through its export runs only at that of `inputs`. `shorter`
    are those inputs at another length, if that is free.
    """
    if not any(map(computes_size, graph.nodes)):
        return graph
    runs = [
        infer_shapes(graph, tensors, with_batch(inputs, batch), _call_or_measure).values
        for batch in ([len(inputs[0])] * len(_BATCHES) if fixed_batch else _BATCHES)
    ]
    sizes: dict[str, int | Size | _Ratio] = {}
    fitted = _by_length(graph, tensors, inputs, shorter, runs[0]) if shorter else {}

    def fold(leaf: Any) -> Any:
        return sizes.get(leaf.name, leaf) if isinstance(leaf, Value) else leaf

    nodes = []
    for raw in graph.nodes:
        node = replace(raw, args=map_leaves(fold, dict(raw.args)))
        if computes_size(node):
            seen = [run[node.name] for run in runs]
            steady = len({*seen}) == 1 and fitted.get(node.name)
            sizes[node.name] = steady or _express(graph, node, seen)
        elif any(isinstance(leaf, _Ratio) for leaf in leaves(node.args)):
            raise _refusal(node, "and gives a fraction to")
        else:
            nodes.append(node)
    output = map_leaves(fold, graph.output)
    if not all(leaf is None or isinstance(leaf, Value) for leaf in leaves(output)):
        raise InvalidModelError("the model returns a size; return only tensors")
    return replace(graph, nodes=tuple(nodes), output=output)


def _by_length(
    graph: Graph, tensors: Mapping[str, Tensor], inputs: Inputs, shorter: Inputs, seen: Any
) -> dict[str, Size]:
    """The sizes that export reads off inner tensors, each fitted as `a * length + b`."""
    inner = [
        node.name
        for node in graph.nodes
        if node.kind == "sym_size" and node.operand.name not in graph.inputs
    ]
    if not inner:
        return {}
    place = next(n for n, x in enumerate(inputs) if x.shape != shorter[n].shape)
    here, there = inputs[place].shape[1], shorter[place].shape[1]
    other = infer_shapes(graph, tensors, shorter, _call_or_measure).values
    length = Size("dim", (graph.inputs[place], 1))
    slopes = {name: (seen[name] - other[name]) // (here - there) for name in inner}
    return {
        name: Size("add", (length.scaled(slope), seen[name] - slope * here))
        for name, slope in slopes.items()
        if slope
    }


def _express(graph: Graph, node: Node, seen: list[Any]) -> int | Size | _Ratio:
    """What the node computes, given its value at each of `_BATCHES`."""
    scale = seen[1] - seen[0]
    offset = seen[0] - _BATCHES[0] * scale
    if not math.isclose(seen[2], _BATCHES[2] * scale + offset):
        raise InvalidModelError(
            f"a size in {node.scope or 'the forward'} is not proportional to the "
            "batch; treat each input of a batch on its own"
        )
    args = tuple(node.args.values())
    if node.kind == "sym_size" and args[0] in map(Value, graph.inputs):
        return Size("dim", (args[0].name, args[1]))
    if node.kind == "size" and any(isinstance(arg, Size | _Ratio) for arg in args):
        return _combine(node, args)
    if isinstance(offset, float):
        raise _refusal(node, "by")
    # Export gives nearly all sizes in terms of the inputs; the others go by the batch.
    return batch_term(graph.inputs[0], scale, offset) if scale else offset


def _combine(node: Node, args: tuple[Any, ...]) -> int | Size | _Ratio:
    op = node.op.removeprefix("size.")
    if op in SIZE_ARITHMETIC and all(isinstance(arg, int | Size) for arg in args):
        return _size(op, *args)
    first, last = _Ratio.of(args[0]), _Ratio.of(args[-1])
    match op:
        case "neg" if isinstance(args[0], Size):
            return _times(args[0], -1)
        case "sym_float":
            return first
        case "mul":
            return _Ratio(_times(first.above, last.above), _times(first.below, last.below))
        case "truediv":
            return _Ratio(_times(first.above, last.below), _times(first.below, last.above))
        case "ceil":
            return _size("floordiv", _size("add", first.above, _less_one(first.below)), first.below)
        case _ if op in _ROUNDINGS:
            return _size("floordiv", first.above, first.below)
    raise _refusal(node, "by")


def _size(op: str, left: int | Size, right: int | Size) -> int | Size:
    if isinstance(left, int) and isinstance(right, int):
        return SIZE_ARITHMETIC[op](left, right)
    size = Size(op, (left, right))
    check_limit("terms in a size", size.terms, MAX_SIZE_TERMS)
    return size


def _times(left: int | Size, right: int | Size) -> int | Size:
    return right if left == 1 else left if right == 1 else _size("mul", left, right)


def _less_one(size: int | Size) -> int | Size:
    return _size("sub", size, 1)


def _call_or_measure(env: Interpreter, node: Node) -> Any:
    if not computes_size(node):
        return env.call(node)
    args = env[list(node.args.values())]
    if node.kind == "sym_size":
        return args[0].shape[args[1]]
    if node.kind == "sym_numel":
        return args[0].numel()
    arithmetic = _ARITHMETIC.get(node.op.removeprefix("size."))
    if arithmetic is None or not all(isinstance(arg, int | float) for arg in args):
        raise _refusal(node, "by")
    return arithmetic(*args)


def _refusal(node: Node, how: str) -> InvalidModelError:
    return InvalidModelError(
        f"{node.scope or 'the forward'} computes with a free size {how} {node.op}; "
        "use it only in shapes"
    )
