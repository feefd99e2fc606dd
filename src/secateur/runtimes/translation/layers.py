"""Rules for convolutions, linears, norms, pooling, resizing and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from secateur.model.editing import hides_nothing
from secateur.model.graph import Node, Value
from secateur.model.layers import CONVOLUTIONS
from secateur.runtimes.translation.writer import FREE, Rule, Writer, require


def _per_axis(values: Any, rank: int) -> list[int]:
    require(isinstance(values, list))  # not padding="same"
    return values * rank if len(values) == 1 else values


def _convolution(out: Writer, node: Node) -> str:
    kernel = out.shape(node["weight"])[2:]
    require(len(out.shape(node.operand)) == len(kernel) + 2)
    each = partial(_per_axis, rank=len(kernel))
    attributes = {
        "kernel_shape": kernel,
        "strides": each(node["stride"]),
        "pads": 2 * each(node["padding"]),
        "dilations": each(node["dilation"]),
        "group": node["groups"],
    }
    if transposed := "transpose" in node.kind:
        attributes["output_padding"] = each(node["output_padding"])
    op = "ConvTranspose" if transposed else "Conv"
    return out.emit(op, node.operand, node["weight"], node["bias"], **attributes)


def _linear(out: Writer, node: Node) -> str:
    if len(out.shape(node.operand)) == 2:
        return out.emit("Gemm", node.operand, node["weight"], node["bias"], transB=1)
    require(not out.model.graph.is_activation(node["weight"]))
    product = out.emit("MatMul", node.operand, out.fixed[node["weight"]].t().contiguous())
    return out.emit("Add", product, node["bias"]) if node["bias"] else product


def _affine(node: Node, shape: Sequence[int]) -> tuple[Any, Any]:
    return node["weight"] or torch.ones(shape), node["bias"] or torch.zeros(shape)


def _batch_norm(out: Writer, node: Node) -> str:
    require(not node["training"])
    affine = _affine(node, out.shape(node["running_mean"]))
    statistics = node["running_mean"], node["running_var"]
    return out.emit("BatchNormalization", node.operand, *affine, *statistics, epsilon=node["eps"])


def _layer_norm(out: Writer, node: Node) -> str:
    shape = node["normalized_shape"]
    affine = _affine(node, shape)
    return out.emit(
        "LayerNormalization", node.operand, *affine, axis=-len(shape), epsilon=node["eps"]
    )


def _group_norm(out: Writer, node: Node) -> str:
    shape, groups = out.shape(node.operand), node["num_groups"]
    grouped = out.emit("Reshape", node.operand, [0, groups, -1])
    unit = torch.ones(groups), torch.zeros(groups)
    normed = out.emit("InstanceNormalization", grouped, *unit, epsilon=node["eps"])
    whole = shape if shape.count(FREE) <= 1 else out.emit("Shape", node.operand)
    normed = out.emit("Reshape", normed, whole)
    per_channel = [-1] + [1] * (len(shape) - 2)
    scale, shift = (out.emit("Reshape", each, per_channel) for each in _affine(node, shape[1:2]))
    return out.emit("Add", out.emit("Mul", normed, scale), shift)


def _pool(op: str, out: Writer, node: Node) -> str:
    require(not (node["ceil_mode"] and node.args.get("count_include_pad")))
    require(node.args.get("divisor_override") is None)
    return out.emit(
        op,
        node.operand,
        kernel_shape=_per_axis(node["kernel_size"], 2),
        strides=_per_axis(node["stride"] or node["kernel_size"], 2),
        pads=2 * _per_axis(node["padding"], 2),
        ceil_mode=node["ceil_mode"],
        dilations=_per_axis(node["dilation"], 2) if op == "MaxPool" else None,
        count_include_pad=node.args.get("count_include_pad"),
    )


def _adaptive_pool(out: Writer, node: Node) -> str:
    sides = list(zip(out.shape(node.operand)[2:], out.shape(Value(node.name))[2:], strict=True))
    if all(new == 1 for _, new in sides):
        return out.emit("GlobalAveragePool", node.operand)
    require(all(FREE not in (old, new) and old % new == 0 for old, new in sides))
    kernel = [old // new for old, new in sides]
    return out.emit("AveragePool", node.operand, kernel_shape=kernel, strides=kernel)


def _resize(out: Writer, node: Node) -> str:
    require(node.op.endswith(".vec"))
    scales = sizes = None
    if node["output_size"]:
        sizes = out.emit(
            "Concat", out.emit("Shape", node.operand, end=2), node["output_size"], axis=0
        )
    else:
        require(all(factor % 1 == 0 for factor in node["scale_factors"]))
        scales = torch.tensor([1.0, 1.0, *node["scale_factors"]])
    corners = "align_corners" if node.args.get("align_corners") else "half_pixel"
    linear = "linear" in node.kind
    return out.emit(
        "Resize",
        node.operand,
        None,
        scales,
        sizes,
        mode="linear" if linear else "nearest",
        nearest_mode="floor",
        coordinate_transformation_mode=corners if linear else "asymmetric",
    )


def _grid_sample(out: Writer, node: Node) -> str:
    return out.emit(
        "GridSample",
        node.operand,
        node["grid"],
        mode=["linear", "nearest", "cubic"][node["interpolation_mode"]],
        padding_mode=["zeros", "border", "reflection"][node["padding_mode"]],
        align_corners=node["align_corners"],
    )


def _attention(out: Writer, node: Node) -> str:
    mask, shape = node["attn_mask"], out.shape(node["query"])
    require(not (node["is_causal"] or node["dropout_p"] or node["enable_gqa"]))
    require(shape[-1] != FREE)
    *outer, rows, columns = range(len(shape))
    keys = out.emit("Transpose", node["key"], perm=[*outer, columns, rows])
    scale = shape[-1] ** -0.5 if node["scale"] is None else node["scale"]
    scores = out.emit("Mul", out.emit("MatMul", node["query"], keys), scale)
    if not hides_nothing(out.model, mask):
        if out.dtype(mask) == torch.bool:  # runtimes merge the layers' equal calls into one
            mask = out.emit("Where", mask, 0, torch.finfo(torch.float32).min)
        scores = out.emit("Add", scores, mask)
    return out.emit("MatMul", out.emit("Softmax", scores, axis=-1), node["value"])


RULES: dict[str, Rule] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention,
    "grid_sampler": _grid_sample,
    "max_pool2d": partial(_pool, "MaxPool"),
    "avg_pool2d": partial(_pool, "AveragePool"),
    "adaptive_avg_pool2d": _adaptive_pool,
    **dict.fromkeys(["upsample_bilinear2d", "upsample_nearest2d"], _resize),
}
