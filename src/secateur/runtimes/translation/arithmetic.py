"""Rules for pointwise operators, reductions and products, with torch's promotion of types."""

from functools import partial
from typing import Any

import torch

from secateur.model.graph import Node, Size, Stored, Value
from secateur.runtimes.translation.writer import TYPES, Rule, Writer, require

_FLOAT_FUNCTIONS = (
    "Relu", "Sigmoid", "Tanh", "HardSwish", "Log", "Exp", "Sqrt", "Reciprocal", "Erf", "Sin", "Cos",
    "Floor", "Ceil",
)  # fmt: skip
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _operands(out: Writer, node: Node, dtype: torch.dtype, count: int = 2) -> list[str]:
    return [out.typed(argument, dtype) for argument in [*node.args.values()][:count]]


def _function(op: str, out: Writer, node: Node, **attributes: Any) -> str:
    require(out.dtype(node) == torch.float32)
    return out.emit(op, out.typed(node.operand, torch.float32), **attributes)


def _numeric(op: str, count: int, out: Writer, node: Node) -> str:
    """An operator for integers and floats alike."""
    require(node.args.get("alpha", 1) == 1 and out.dtype(node) != torch.bool)
    return out.emit(op, *_operands(out, node, out.dtype(node), count))


def _subtract_from(out: Writer, node: Node) -> str:
    require(node["alpha"] == 1)
    return out.emit("Sub", *reversed(_operands(out, node, out.dtype(node))))


def _divide(out: Writer, node: Node) -> str:
    rounding = "floor" if node.kind == "floor_divide" else node.args.get("rounding_mode")
    operands, floats = _operands(out, node, out.dtype(node)), out.dtype(node).is_floating_point
    require(rounding != "trunc" or not floats)
    if rounding == "floor" and not floats:
        return out.floor_divide(*operands)
    quotient = out.emit("Div", *operands)
    return out.emit("Floor", quotient) if rounding == "floor" else quotient


def _extreme(op: str, out: Writer, node: Node) -> str | list[str]:
    if node.op.endswith(".dim"):
        values = out.emit(f"Reduce{op}", node.operand, [node["dim"]], keepdims=node["keepdim"])
        return [values, _position(f"Arg{op}", out, node)]
    require("other" in node.args)  # the other overloads reduce
    return _numeric(op, 2, out, node)


def _remainder(out: Writer, node: Node) -> str:
    require(not out.dtype(node).is_floating_point)  # for floats, ONNX has only C's fmod
    return _numeric("Mod", 2, out, node)


def _clamp(out: Writer, node: Node) -> str:
    dtype = out.dtype(node)
    result = out.typed(node.operand, dtype)
    for op, bound in (("Max", node.args.get("min")), ("Min", node.args.get("max"))):
        if bound is not None:
            result = out.emit(op, result, out.typed(bound, dtype))
    return result


def _compare(op: str, out: Writer, node: Node) -> str:
    sides = (node["self"], node["other"])
    dtype = torch.result_type(*(_stand_in(out, side) for side in sides))
    return out.emit(op, *_operands(out, node, torch.int32 if dtype == torch.bool else dtype))


def _stand_in(out: Writer, argument: Any) -> Any:
    return out.model.shapes[argument] if isinstance(argument, Value | Stored | Size) else argument


def _logic(op: str, count: int, out: Writer, node: Node) -> str:
    require(out.dtype(node) == torch.bool)  # on integers these work bit by bit
    return out.emit(op, *_operands(out, node, torch.bool, count))


def _choose(out: Writer, node: Node, condition: Any, *sides: Any) -> str:
    require(len(sides) == 2 and out.dtype(node) != torch.bool)
    return out.emit("Where", condition, *(out.typed(side, out.dtype(node)) for side in sides))


def _reduce(op: str, out: Writer, node: Node) -> str:
    require(node.args.get("dim") and out.dtype(node) != torch.bool)
    operand = out.typed(node.operand, out.dtype(node))
    return out.emit(op, operand, node["dim"], keepdims=node["keepdim"])


def _position(op: str, out: Writer, node: Node) -> str:
    require(node["dim"] is not None)
    return out.emit(op, node.operand, axis=node["dim"], keepdims=node["keepdim"])


def _norm(out: Writer, node: Node) -> str:
    require(node["ord"] in (1, 2))
    return _reduce(f"ReduceL{node['ord']:.0f}", out, node)


def _running_sum(out: Writer, node: Node) -> str:
    return out.emit("CumSum", out.typed(node.operand, out.dtype(node)), torch.tensor(node["dim"]))


def _top(out: Writer, node: Node) -> list[str]:
    values = out.emit("TopK", node.operand, [node["k"]], axis=node["dim"], largest=node["largest"])
    out.nodes[-1].output.append(indices := f"{values}_indices")
    return [values, indices]


def _fake_quantize(out: Writer, node: Node) -> str:
    require((node["quant_min"], node["quant_max"]) == (0, 255))
    grid = out.name(node["scale"]), out.name(torch.tensor(node["zero_point"], dtype=torch.uint8))
    return out.emit("DequantizeLinear", out.emit("QuantizeLinear", node.operand, *grid), *grid)


def _convert(out: Writer, node: Node) -> str:
    require(out.dtype(node.operand) in TYPES)
    return out.typed(node.operand, out.dtype(node))


RULES: dict[str, Rule] = {
    **{op.lower(): partial(_function, op) for op in _FLOAT_FUNCTIONS},
    "rsqrt": lambda out, n: out.emit("Reciprocal", _function("Sqrt", out, n)),
    "hardsigmoid": partial(_function, "HardSigmoid", alpha=1 / 6, beta=0.5),
    "leaky_relu": lambda out, n: _function("LeakyRelu", out, n, alpha=float(n["negative_slope"])),
    "gelu": lambda out, n: _function("Gelu", out, n, approximate=n["approximate"]),
    "softmax": lambda out, n: _function("Softmax", out, n, axis=n["dim"]),
    "log_softmax": lambda out, n: _function("LogSoftmax", out, n, axis=n["dim"]),
    "silu": lambda out, n: out.emit("Mul", n.operand, out.emit("Sigmoid", n.operand)),
    "hardtanh": lambda out, n: out.emit("Clip", n.operand, n["min_val"], n["max_val"]),
    "relu6": lambda out, n: out.emit("Clip", n.operand, 0, 6),
    **{op.lower(): partial(_numeric, op, 1) for op in ("Abs", "Neg", "Sign")},
    **{op.lower(): partial(_numeric, op, 2) for op in ("Add", "Sub", "Mul", "Pow")},
    **dict.fromkeys(["matmul", "bmm", "mm"], partial(_numeric, "MatMul", 2)),
    "remainder": _remainder,
    "rsub": _subtract_from,
    **dict.fromkeys(["div", "floor_divide"], _divide),
    **dict.fromkeys(["min", "minimum"], partial(_extreme, "Min")),
    **dict.fromkeys(["max", "maximum"], partial(_extreme, "Max")),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),
    **{kind: partial(_compare, op) for kind, op in _COMPARISONS.items()},
    "ne": lambda out, n: out.emit("Not", _compare("Equal", out, n)),
    **dict.fromkeys(["__and__", "bitwise_and", "logical_and"], partial(_logic, "And", 2)),
    **dict.fromkeys(["__or__", "bitwise_or", "logical_or"], partial(_logic, "Or", 2)),
    **dict.fromkeys(["bitwise_not", "logical_not"], partial(_logic, "Not", 1)),
    "where": lambda out, n: _choose(out, n, *n.args.values()),
    "masked_fill": lambda out, n: _choose(out, n, n["mask"], n["value"], n["self"]),
    "mean": partial(_reduce, "ReduceMean"),
    "sum": partial(_reduce, "ReduceSum"),
    "amax": partial(_reduce, "ReduceMax"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "linalg_vector_norm": _norm,
    "cumsum": _running_sum,
    "topk": _top,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    **dict.fromkeys(["to", "_to_copy", "type_as"], _convert),
}
