"""Activations, arithmetic, comparisons and casts."""

from functools import partial, reduce
from math import isclose
from typing import Any

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Ref, Rule, dtype_of, require
from secateur.model.graph import Stored


def plain(name: str, g: GraphBuilder, op: Op) -> Any:
    """The same operator under ATen's name."""
    return g.call(name, *op.inputs)


def as_number(g: GraphBuilder, ref: Ref, beside: Ref) -> Any:
    """A constant of one value as a number, where that changes neither the shape nor the type."""
    single = isinstance(ref, Stored) and g.tensors[ref.name].numel() == 1
    if single and g.rank(ref) <= g.rank(beside) and g.dtype(ref) == g.dtype(beside) != torch.bool:
        return g.number(ref)
    return ref


def commutative(name: str, g: GraphBuilder, op: Op) -> Any:
    def combine(left: Ref, right: Ref) -> Any:
        if isinstance(left, Stored) and not isinstance(right, Stored):
            left, right = right, left
        return g.call(name, left, as_number(g, right, left))

    return reduce(combine, op.inputs)


def subtract(g: GraphBuilder, op: Op) -> Any:
    left, right = op.inputs
    if (number := as_number(g, left, right)) is not left:
        return g.call("rsub.Scalar", right, number)
    return g.call("sub.Tensor", left, as_number(g, right, left))


def divide(g: GraphBuilder, op: Op) -> Any:
    left, right = op.inputs
    if g.dtype(left).is_floating_point:
        return g.call("div.Tensor", left, as_number(g, right, left))
    return g.call("div.Tensor_mode", left, as_number(g, right, left), rounding_mode="trunc")


def power(g: GraphBuilder, op: Op) -> Any:
    base, exponent = op.inputs
    number = as_number(g, exponent, base)
    overload = "Tensor_Tensor" if number is exponent else "Tensor_Scalar"
    return cast(g, g.call(f"pow.{overload}", base, number), g.dtype(base))


def compare(name: str, g: GraphBuilder, op: Op) -> Any:
    left, right = op.inputs
    number = as_number(g, right, left)
    return g.call(f"{name}.{'Tensor' if number is right else 'Scalar'}", left, number)


def clip(g: GraphBuilder, op: Op) -> Any:
    bounds = [op["min"], op["max"]]
    if not all(bound is None or isinstance(bound, Stored) for bound in bounds):
        return g.call("clamp.Tensor", op.x, *bounds)
    low, high = map(g.number, bounds)
    if low is None and high is None:
        return op.x
    ordered = isinstance(low, float) and isinstance(high, float) and low < high
    return g.call("hardtanh" if ordered else "clamp", op.x, low, high)


def hard_sigmoid(g: GraphBuilder, op: Op) -> Any:
    if isclose(op["alpha"], 1 / 6, rel_tol=1e-5) and op["beta"] == 0.5:
        return g.call("hardsigmoid", op.x)
    line = g.call("add.Tensor", g.call("mul.Tensor", op.x, op["alpha"]), op["beta"])
    return g.call("hardtanh", line, 0.0, 1.0)


def prelu(g: GraphBuilder, op: Op) -> Any:
    x, slope = op.inputs
    shape = (1,) * (g.rank(x) - g.rank(slope)) + g.shape(slope)
    if all(length == 1 for axis, length in enumerate(shape) if axis != 1):
        return g.call("prelu", x, g.call("reshape", slope, [-1]))
    return g.call("where.self", g.call("lt.Scalar", x, 0), g.call("mul.Tensor", x, slope), x)


def swish(g: GraphBuilder, op: Op) -> Any:
    scaled = op.x if op["alpha"] == 1 else g.call("mul.Tensor", op.x, op["alpha"])
    return g.call("mul.Tensor", op.x, g.call("sigmoid", scaled))


def is_infinite(g: GraphBuilder, op: Op) -> Any:
    signs = (op["detect_negative"], op["detect_positive"])
    return g.call({(1, 0): "isneginf", (0, 1): "isposinf", (1, 1): "isinf"}[signs], op.x)


def dropout(g: GraphBuilder, op: Op) -> Any:
    require(not g.number(op["training_mode"]), "training mode")
    return (op.x, g.full(g.sizes(op.x), True, torch.bool)) if op.outputs > 1 else op.x


def cast(g: GraphBuilder, ref: Ref, dtype: torch.dtype) -> Any:
    return ref if g.dtype(ref) == dtype else g.call("to.dtype", ref, dtype)


_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN Log
    Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"""
_RENAMED = {
    "Not": "logical_not",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseNot": "bitwise_not",
    "BitwiseAnd": "bitwise_and.Tensor",
    "BitwiseOr": "bitwise_or.Tensor",
    "BitwiseXor": "bitwise_xor.Tensor",
    "Where": "where.self",
}
_COMPARISONS = {
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}
_sum = partial(commutative, "add.Tensor")

RULES: dict[str, Rule] = {
    **{name: partial(plain, name.lower()) for name in _SAME_NAME.split()},
    **{name: partial(plain, ours) for name, ours in _RENAMED.items()},
    **{name: partial(compare, ours) for name, ours in _COMPARISONS.items()},
    "Add": _sum,
    "Sum": _sum,
    "Mean": lambda g, op: g.call("div.Tensor", _sum(g, op), len(op.inputs)),
    "Mul": partial(commutative, "mul.Tensor"),
    "Sub": subtract,
    "Div": divide,
    "Pow": power,
    "Mod": lambda g, op: plain("fmod.Tensor" if op["fmod"] else "remainder.Tensor", g, op),
    "Max": lambda g, op: reduce(partial(g.call, "maximum"), op.inputs),
    "Min": lambda g, op: reduce(partial(g.call, "minimum"), op.inputs),
    "Clip": clip,
    "IsInf": is_infinite,
    "Celu": lambda g, op: g.call("celu", op.x, op["alpha"]),
    "Elu": lambda g, op: g.call("elu", op.x, op["alpha"]),
    "Selu": lambda g, op: g.call("elu", op.x, op["alpha"], op["gamma"]),
    "Gelu": lambda g, op: g.call("gelu", op.x, approximate=op["approximate"]),
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": lambda g, op: g.call("leaky_relu", op.x, op["alpha"]),
    "PRelu": prelu,
    "Softsign": lambda g, op: g.call(
        "div.Tensor", op.x, g.call("add.Tensor", g.call("abs", op.x), 1)
    ),
    "Swish": swish,
    "ThresholdedRelu": lambda g, op: g.call("threshold", op.x, op["alpha"], 0.0),
    "Identity": lambda g, op: op.x,
    "Dropout": dropout,
    "Cast": lambda g, op: cast(g, op.x, dtype_of(op["to"])),
    "CastLike": lambda g, op: cast(g, op.x, g.dtype(op.inputs[1])),
}
