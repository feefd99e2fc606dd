"""Matrix products and attention. A product with a constant matrix becomes a linear layer."""

from typing import Any

from secateur.formats.onnx.builder import GraphBuilder, Op, Ref, Rule, require
from secateur.model.graph import Stored


def matmul(g: GraphBuilder, op: Op) -> Any:
    left, right = op.inputs
    if isinstance(right, Stored) and g.rank(right) == 2 and g.dtype(right).is_floating_point:
        return g.call("linear", left, g.transposed(right))
    return g.call("matmul", left, right)


def gemm(g: GraphBuilder, op: Op) -> Any:
    require(g.rank(op["A"]) == g.rank(op["B"]) == 2, "factors that are no matrices")
    x = g.call("t", op["A"]) if op["transA"] else op["A"]
    weight = _scaled(g, op["B"] if op["transB"] else g.transposed(op["B"]), op["alpha"])
    bias = op["C"] and _scaled(g, op["C"], op["beta"])
    if bias is None or g.shape(bias) == g.shape(weight)[:1]:
        return g.call("linear", x, weight, bias)
    return g.call("add.Tensor", g.call("linear", x, weight), bias)


def attention(g: GraphBuilder, op: Op) -> Any:
    require(not any(op.inputs[4:]), "a cache of keys and values")
    require(not op["softcap"], "a cap on its scores")
    require({op["left_window_size"], op["right_window_size"]} <= {None, -1}, "a window")
    query, key, value = op.inputs[:3]
    if packed := g.rank(query) == 3:  # (batch, sequence, heads * width)
        query = _split_heads(g, query, op["q_num_heads"])
        key, value = (_split_heads(g, each, op["kv_num_heads"]) for each in (key, value))
    mask = op["attn_mask"]
    require(not (mask and op["is_causal"]), "both a mask and causal masking")
    require(not mask or g.shape(mask)[-1] in (1, g.shape(key)[2]), "a mask shorter than its keys")
    attended = g.call(
        "scaled_dot_product_attention",
        *(query, key, value, mask),
        is_causal=bool(op["is_causal"]),
        scale=op["scale"],
        enable_gqa=g.shape(query)[1] != g.shape(key)[1],
    )
    return _merge_heads(g, attended) if packed else attended


def _split_heads(g: GraphBuilder, ref: Ref, heads: int) -> Any:
    split = g.call("unflatten.int", ref, 2, [heads, g.shape(ref)[2] // heads])
    return g.call("transpose.int", split, 1, 2)


def _merge_heads(g: GraphBuilder, ref: Ref) -> Any:
    return g.call("flatten.using_ints", g.call("transpose.int", ref, 1, 2), 2)


def _scaled(g: GraphBuilder, ref: Ref, factor: float) -> Any:
    return ref if factor == 1 else g.call("mul.Tensor", ref, factor)


RULES: dict[str, Rule] = {
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": lambda g, op: g.call("einsum", op["equation"], op.inputs),
    "Attention": attention,
}
