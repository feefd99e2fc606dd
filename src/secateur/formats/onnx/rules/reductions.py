"""Operators that run along axes: reductions, softmax, running sums and the largest values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Ref, Rule, require
from secateur.formats.onnx.rules.elementwise import cast

Reduce = Callable[[GraphBuilder, Ref, list[int], bool], Any]


def reduction(reduce: Reduce | str, before: str | None = None, after: str | None = None) -> Rule:
    """`before` and `after` are element-wise operators around the reduction itself."""

    def rule(g: GraphBuilder, op: Op) -> Any:
        x = g.call(before, op.x) if before else op.x
        axes = g.fixed(op["axes"]) or ([] if op["noop_with_empty_axes"] else [*range(g.rank(x))])
        if axes and isinstance(reduce, str):
            x = g.call(reduce, x, axes, bool(op["keepdims"]))
        elif axes and callable(reduce):
            x = reduce(g, x, axes, bool(op["keepdims"]))
        return cast(g, g.call(after, x) if after else x, g.dtype(op.x))

    return rule


def _product(g: GraphBuilder, x: Any, axes: list[int], keep: bool) -> Any:
    for axis in sorted((axis % g.rank(x) for axis in axes), reverse=True):
        x = g.call("prod.dim_int", x, axis, keep)
    return x


def _length(g: GraphBuilder, x: Ref, axes: list[int], keep: bool) -> Any:
    return g.call("linalg_vector_norm", x, 2, axes, keep)


def position(name: str, g: GraphBuilder, op: Op) -> Any:
    axis, keep = op["axis"], bool(op["keepdims"])
    if not op["select_last_index"]:
        return g.call(name, op.x, axis, keep)
    from_end = g.call(name, g.call("flip", op.x, [axis]), axis, keep)
    return g.call("rsub.Scalar", from_end, g.shape(op.x)[axis] - 1)


def softmax(name: str, g: GraphBuilder, op: Op) -> Any:
    axis = op["axis"] % g.rank(op.x)
    if op.opset >= 13 or all(length == 1 for length in g.shape(op.x)[axis + 1 :]):
        return g.call(name, op.x, axis)
    # Older opsets normalise over the axis and all behind it.
    flat = g.call(name, g.call("flatten.using_ints", op.x, axis), axis)
    return g.call("reshape", flat, g.sizes(op.x))


def running_sum(g: GraphBuilder, op: Op) -> Any:
    (axis,) = g.fixed(op["axis"])
    x = g.call("flip", op.x, [axis]) if op["reverse"] else op.x
    total = g.call("cumsum", x, axis, dtype=None if g.dtype(x) == torch.float32 else g.dtype(x))
    total = g.call("sub.Tensor", total, x) if op["exclusive"] else total
    return g.call("flip", total, [axis]) if op["reverse"] else total


def top_k(g: GraphBuilder, op: Op) -> Any:
    return tuple(g.call("topk", op.x, g.number(op["K"]), op["axis"], bool(op["largest"])))


def global_pool(kind: str, g: GraphBuilder, op: Op) -> Any:
    rank = g.rank(op.x) - 2
    require(1 <= rank <= 3, f"{rank} spatial axes")
    if kind == "avg":
        return g.call(f"adaptive_avg_pool{rank}d", op.x, [1] * rank)
    return g.call("amax", op.x, [*range(2, rank + 2)], True)


RULES: dict[str, Rule] = {
    "ReduceMean": reduction("mean.dim"),
    "ReduceSum": reduction("sum.dim_IntList"),
    "ReduceMax": reduction("amax"),
    "ReduceMin": reduction("amin"),
    "ReduceProd": reduction(_product),
    "ReduceL1": reduction("sum.dim_IntList", before="abs"),
    "ReduceL2": reduction(_length),
    "ReduceSumSquare": reduction("sum.dim_IntList", before="square"),
    "ReduceLogSum": reduction("sum.dim_IntList", after="log"),
    "ReduceLogSumExp": reduction("logsumexp"),
    "ArgMax": partial(position, "argmax"),
    "ArgMin": partial(position, "argmin"),
    "Softmax": partial(softmax, "softmax.int"),
    "LogSoftmax": partial(softmax, "log_softmax.int"),
    "CumSum": running_sum,
    "TopK": top_k,
    "GlobalAveragePool": partial(global_pool, "avg"),
    "GlobalMaxPool": partial(global_pool, "max"),
}
