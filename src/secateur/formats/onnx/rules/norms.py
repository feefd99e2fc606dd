"""Normalisation layers."""

from typing import Any

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Rule, require


def batch_norm(g: GraphBuilder, op: Op) -> Any:
    x, weight, bias, mean, variance = op.inputs
    momentum, eps = 1 - op["momentum"], op["epsilon"]
    if op["training_mode"] or op.outputs > 1:  # which is how weights are standardised
        return g.call("batch_norm", x, weight, bias, None, None, True, momentum, eps, True)
    return g.call("batch_norm", x, weight, bias, mean, variance, False, momentum, eps, True)


def instance_norm(g: GraphBuilder, op: Op) -> Any:
    return g.call("instance_norm", *op.inputs, None, None, True, 0.1, op["epsilon"], True)


def group_norm(g: GraphBuilder, op: Op) -> Any:
    x, *affine = op.inputs
    if op.opset < 21:  # one scale for each group, not for each channel
        size = g.shape(x)[1] // op["num_groups"]
        affine = [g.call("repeat_interleave.self_int", each, size) for each in affine]
    return g.call("group_norm", x, op["num_groups"], *affine, op["epsilon"])


def layer_norm(g: GraphBuilder, op: Op) -> Any:
    shape = list(g.shape(op.x)[op["axis"] :])
    weight, bias = (_spread(g, op[name], shape) for name in ("Scale", "B"))
    normed = g.call("layer_norm", op.x, shape, weight, bias, op["epsilon"])
    if op.outputs == 1:
        return normed
    variance, mean = g.call("var_mean.dim", op.x, [*range(-len(shape), 0)], False, True)
    return normed, mean, g.call("rsqrt", g.call("add.Tensor", variance, op["epsilon"]))


def rms_norm(g: GraphBuilder, op: Op) -> Any:
    shape = list(g.shape(op.x)[op["axis"] :])
    return g.call("rms_norm", op.x, shape, _spread(g, op["scale"], shape), op["epsilon"])


def unit_length(g: GraphBuilder, op: Op) -> Any:
    length = g.call("linalg_vector_norm", op.x, op["p"], [op["axis"]], True)
    return g.call("div.Tensor", op.x, g.call("clamp_min", length, torch.finfo().tiny))


def local_response(g: GraphBuilder, op: Op) -> Any:
    require(g.rank(op.x) == 4, "an input that is no image")
    size = op["size"]
    squares = g.call("pad", g.call("square", op.x), [0, 0, 0, 0, (size - 1) // 2, size // 2])
    means = g.call("mean.dim", g.call("unfold", squares, 1, size, 1), [-1])
    divisor = g.call("add.Tensor", g.call("mul.Tensor", means, op["alpha"]), op["bias"])
    return g.call("div.Tensor", op.x, g.call("pow.Tensor_Scalar", divisor, op["beta"]))


def _spread(g: GraphBuilder, ref: Any, shape: list[int]) -> Any:
    return ref if ref is None or list(g.shape(ref)) == shape else g.call("expand", ref, shape)


RULES: dict[str, Rule] = {
    "BatchNormalization": batch_norm,
    "InstanceNormalization": instance_norm,
    "GroupNormalization": group_norm,
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "LpNormalization": unit_length,
    "LRN": local_response,
}
