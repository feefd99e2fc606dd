"""A graph of the common operators as ONNX, node for node.

torch's exporter traces the model twice more and takes seconds; a graph is already flat and has
its shapes, so this takes milliseconds. Whatever it does not know goes to torch's exporter.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from secateur.model.editing import hides_nothing
from secateur.model.execution import Interpreter, infer_shapes
from secateur.model.graph import Node, Size, Stored, Value, leaves
from secateur.model.inputs import placeholders
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.models import BATCH

OPSET = 20

_ANY_TYPE = ("topk", "eq", "expand")  # the other rules are for float32 results


def translate(model: Model, output_names: Sequence[str]) -> onnx.ModelProto:
    """Raises NotImplementedError for an operator, or a use of one, that has no rule here."""
    _require(not model.card.dims)
    writer = _Writer(model)
    for node in model.graph.nodes:
        writer.add(node)
    graph = writer.proto.graph
    graph.input.extend(writer.declare(Value(name), name) for name in model.graph.inputs)
    for value, name in zip(model.graph.outputs, output_names, strict=True):
        graph.node.append(helper.make_node("Identity", [writer.name(value)], [name]))
        graph.output.append(writer.declare(value, name))
    return writer.proto


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


class _Writer:
    def __init__(self, model: Model) -> None:
        tensors = model.tensors()
        self.model = model
        self.larger = infer_shapes(model.graph, tensors, placeholders(model.card, SHAPE_BATCH + 1))
        self.fixed = Interpreter({}, tensors.__getitem__, {}, torch.device("cpu"))
        """The values that depend on no input, such as a standardised weight. They are stored."""
        self.names: dict[Value | Stored, str] = {Value(n): n for n in model.graph.inputs}
        self.proto = helper.make_model_gen_version(
            helper.make_graph([], "model", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="secateur",
        )
        self.nodes, self.initializers = self.proto.graph.node, self.proto.graph.initializer
        self.layer = ""

    def add(self, node: Node) -> None:
        batched = any(isinstance(leaf, Size) for leaf in leaves(node.args))
        if not batched and self.fixed.values.keys() >= set(node.sources):
            self.fixed.values[node.name] = self.fixed.call(node)
            return
        results = leaves(self.model.shapes.values[node.name])
        _require(node.kind in _RULES)
        _require(node.kind in _ANY_TYPE or all(r.dtype == torch.float32 for r in results))
        _require(not batched or node.kind in ("reshape", "unflatten", "expand"))
        self.layer = self.model.layer_of(node)
        made = _RULES[node.kind](self, node)
        if isinstance(made, str):
            self.names[Value(node.name)] = made
        else:
            self.names |= {Value(node.name, item): name for item, name in enumerate(made)}

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add one ONNX node, and return the name of its result."""
        name = f"/{self.layer}/{op}_{len(self.nodes)}"
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        self.nodes.append(
            helper.make_node(op, list(map(self.name, given)), [name], name, **attributes)
        )
        return name

    def name(self, argument: Any) -> str:
        """Numbers become float constants, and lists of numbers become int64 ones."""
        match argument:
            case None:
                return ""
            case str():
                return argument
            case Value() | Stored():
                if argument not in self.names:
                    key = f"/{argument.name}" if isinstance(argument, Stored) else None
                    self.names[argument] = self.store(self.fixed[argument], key)
                return self.names[argument]
            case Tensor():
                return self.store(argument)
        dtype = torch.int64 if isinstance(argument, list) else torch.float32
        return self.store(torch.tensor(argument, dtype=dtype))

    def store(self, tensor: Tensor, name: str | None = None) -> str:
        name = name or f"/.constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(tensor.numpy(), name))
        return name

    def shape(self, value: Value | Stored) -> list[int]:
        """A value's shape, with -1 on the axis that follows the batch."""
        sizes = zip(self.model.shapes[value].shape, self.larger[value].shape, strict=True)
        shape = [size if size == larger else -1 for size, larger in sizes]
        _require(shape.count(-1) <= 1)
        return shape

    def declare(self, value: Value, name: str) -> onnx.ValueInfoProto:
        sizes = zip(self.shape(value), self.model.shapes[value].shape, strict=True)
        shape = [n if n >= 0 else BATCH if seen == SHAPE_BATCH else None for n, seen in sizes]
        _require(self.model.shapes[value].dtype == torch.float32)
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def _per_axis(values: Any, rank: int) -> list[int]:
    _require(isinstance(values, list))  # not padding="same"
    return values * rank if len(values) == 1 else values


def _convolution(out: _Writer, node: Node) -> str:
    kernel = out.shape(node["weight"])[2:]
    _require(len(out.shape(node.operand)) == len(kernel) + 2)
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


def _linear(out: _Writer, node: Node) -> str:
    if len(out.shape(node.operand)) == 2:
        return out.emit("Gemm", node.operand, node["weight"], node["bias"], transB=1)
    _require(not out.model.graph.is_activation(node["weight"]))
    product = out.emit("MatMul", node.operand, out.fixed[node["weight"]].t().contiguous())
    return out.emit("Add", product, node["bias"]) if node["bias"] else product


def _affine(node: Node, shape: Sequence[int]) -> tuple[Any, Any]:
    return node["weight"] or torch.ones(shape), node["bias"] or torch.zeros(shape)


def _batch_norm(out: _Writer, node: Node) -> str:
    _require(not node["training"])
    affine = _affine(node, out.shape(node["running_mean"]))
    statistics = node["running_mean"], node["running_var"]
    return out.emit("BatchNormalization", node.operand, *affine, *statistics, epsilon=node["eps"])


def _layer_norm(out: _Writer, node: Node) -> str:
    shape = node["normalized_shape"]
    affine = _affine(node, shape)
    return out.emit(
        "LayerNormalization", node.operand, *affine, axis=-len(shape), epsilon=node["eps"]
    )


def _group_norm(out: _Writer, node: Node) -> str:
    shape, groups = out.shape(node.operand), node["num_groups"]
    grouped = out.emit("Reshape", node.operand, [0, groups, -1])
    unit = torch.ones(groups), torch.zeros(groups)
    normed = out.emit("InstanceNormalization", grouped, *unit, epsilon=node["eps"])
    per_channel = [-1] + [1] * (len(shape) - 2)
    scale, shift = (out.emit("Reshape", each, per_channel) for each in _affine(node, shape[1:2]))
    return out.emit("Add", out.emit("Mul", out.emit("Reshape", normed, shape), scale), shift)


def _pool(op: str, out: _Writer, node: Node) -> str:
    _require(not (node["ceil_mode"] and node.args.get("count_include_pad")))
    _require(node.args.get("divisor_override") is None)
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


def _adaptive_pool(out: _Writer, node: Node) -> str:
    sides = list(zip(out.shape(node.operand)[2:], out.shape(Value(node.name))[2:], strict=True))
    if all(new == 1 for _, new in sides):
        return out.emit("GlobalAveragePool", node.operand)
    _require(all(old % new == 0 for old, new in sides))
    kernel = [old // new for old, new in sides]
    return out.emit("AveragePool", node.operand, kernel_shape=kernel, strides=kernel)


def _resize(out: _Writer, node: Node) -> str:
    old, new = out.shape(node.operand), out.shape(Value(node.name))
    whole = all(after % before == 0 for before, after in zip(old, new, strict=True))
    _require(node.op.endswith(".vec") and (whole or node["output_size"]))
    corners = "align_corners" if node.args.get("align_corners") else "half_pixel"
    linear = "linear" in node.kind
    leading = out.emit("Shape", node.operand, end=2)
    return out.emit(
        "Resize",
        node.operand,
        None,
        None,
        out.emit("Concat", leading, new[2:], axis=0),
        mode="linear" if linear else "nearest",
        nearest_mode="floor",
        coordinate_transformation_mode=corners if linear else "asymmetric",
    )


def _binary(op: str, out: _Writer, node: Node) -> str:
    _require(node.args.get("alpha", 1) == 1 and node.args.get("rounding_mode") is None)
    return out.emit(op, *list(node.args.values())[:2])


def _transpose(out: _Writer, node: Node) -> str:
    order = list(range(len(out.shape(node.operand))))
    if node.kind == "permute":
        order = [order[dim] for dim in node["dims"]]
    else:
        order[node["dim0"]], order[node["dim1"]] = order[node["dim1"]], order[node["dim0"]]
    return out.emit("Transpose", node.operand, perm=order)


def _slice(out: _Writer, node: Node) -> str:
    end = 2**63 - 1 if node["end"] is None else node["end"]
    return out.emit(
        "Slice", node.operand, [node["start"] or 0], [end], [node["dim"]], [node["step"]]
    )


def _split(out: _Writer, node: Node) -> list[str]:
    dim, pieces, start = node["dim"], [], 0
    _require(out.shape(node.operand)[dim] >= 0)
    for item in range(len(out.model.shapes.values[node.name])):
        size = 1 if node.kind == "unbind" else out.shape(Value(node.name, item))[dim]
        piece = out.emit("Slice", node.operand, [start], [start + size], [dim])
        pieces.append(out.emit("Squeeze", piece, [dim]) if node.kind == "unbind" else piece)
        start += size
    return pieces


def _pad(out: _Writer, node: Node) -> str:
    _require(node.args.get("mode", "constant") == "constant")
    pads = node["pad"] + [0] * (2 * len(out.shape(node.operand)) - len(node["pad"]))
    return out.emit(
        "Pad", node.operand, pads[-2::-2] + pads[::-2], node["value"]
    )  # last axis first


def _expand(out: _Writer, node: Node) -> str:
    _require(all(size.op == "dim" for size in node["size"] if isinstance(size, Size)))
    sizes = [
        out.emit("Shape", size.args[0], end=1) if isinstance(size, Size) else [abs(size)]
        for size in node["size"]
    ]
    return out.emit("Expand", node.operand, out.emit("Concat", *sizes, axis=0))


def _attention(out: _Writer, node: Node) -> str:
    mask, shape = node["attn_mask"], out.shape(node["query"])
    _require(not (node["is_causal"] or node["dropout_p"] or node["enable_gqa"]))
    mask = None if hides_nothing(out.model, mask) else mask
    _require(mask is None or out.model.shapes[mask].is_floating_point())
    *outer, rows, columns = range(len(shape))
    keys = out.emit("Transpose", node["key"], perm=[*outer, columns, rows])
    scale = shape[-1] ** -0.5 if node["scale"] is None else node["scale"]
    scores = out.emit("Mul", out.emit("MatMul", node["query"], keys), scale)
    scores = out.emit("Add", scores, mask) if mask else scores
    return out.emit("MatMul", out.emit("Softmax", scores, axis=-1), node["value"])


def _top(out: _Writer, node: Node) -> list[str]:
    values = out.emit("TopK", node.operand, [node["k"]], axis=node["dim"], largest=node["largest"])
    out.nodes[-1].output.append(indices := f"{values}_indices")
    return [values, indices]


def _equal(out: _Writer, node: Node) -> str:
    _require(node.op == "eq.Tensor")
    _require(len({out.model.shapes[operand].dtype for operand in node.operands}) == 1)
    return out.emit("Equal", node["self"], node["other"])


def _subtract_from(out: _Writer, node: Node) -> str:
    _require(node["alpha"] == 1)
    return out.emit("Sub", node["other"], node["self"])


def _same(out: _Writer, node: Node) -> str:
    _require(not node.args.get("train"))
    return out.name(node.operand)


def _reshape(out: _Writer, node: Node) -> str:
    return out.emit("Reshape", node.operand, out.shape(Value(node.name)))


def _reduce(op: str, out: _Writer, node: Node) -> str:
    _require(node.args.get("dim"))
    return out.emit(op, node.operand, node["dim"], keepdims=node["keepdim"])


def _unary(op: str, out: _Writer, node: Node, **attributes: Any) -> str:
    return out.emit(op, node.operand, **attributes)


_RULES: dict[str, Callable[[_Writer, Node], str | list[str]]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention,
    "max_pool2d": partial(_pool, "MaxPool"),
    "avg_pool2d": partial(_pool, "AveragePool"),
    "adaptive_avg_pool2d": _adaptive_pool,
    "mean": partial(_reduce, "ReduceMean"),
    "sum": partial(_reduce, "ReduceSum"),
    **dict.fromkeys(["upsample_bilinear2d", "upsample_nearest2d"], _resize),
    **{op.lower(): partial(_binary, op) for op in ("Add", "Sub", "Mul", "Div", "MatMul")},
    **{op.lower(): partial(_unary, op) for op in ("Relu", "Sigmoid", "Tanh", "HardSwish")},
    "hardsigmoid": partial(_unary, "HardSigmoid", alpha=1 / 6, beta=0.5),
    "leaky_relu": lambda out, n: _unary("LeakyRelu", out, n, alpha=float(n["negative_slope"])),
    "gelu": lambda out, n: _unary("Gelu", out, n, approximate=n["approximate"]),
    "softmax": lambda out, n: _unary("Softmax", out, n, axis=n["dim"]),
    "log_softmax": lambda out, n: _unary("LogSoftmax", out, n, axis=n["dim"]),
    "silu": lambda out, n: out.emit("Mul", n.operand, out.emit("Sigmoid", n.operand)),
    "hardtanh": lambda out, n: out.emit("Clip", n.operand, n["min_val"], n["max_val"]),
    "relu6": lambda out, n: out.emit("Clip", n.operand, 0, 6),
    **dict.fromkeys(
        ["dropout", "feature_dropout", "contiguous", "clone", "alias", "detach"], _same
    ),
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["permute", "transpose"], _transpose),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unbind"], _split),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    "cat": lambda out, n: out.emit("Concat", *n["tensors"], axis=n["dim"]),
    "select": lambda out, n: out.emit("Gather", n.operand, torch.tensor(n["index"]), axis=n["dim"]),
    "slice": _slice,
    "expand": _expand,
    "topk": _top,
    "eq": _equal,
    "rsub": _subtract_from,
    "log": partial(_unary, "Log"),
    "rsqrt": lambda out, n: out.emit("Reciprocal", out.emit("Sqrt", n.operand)),
    **dict.fromkeys(["to", "_to_copy"], partial(_unary, "Cast", to=onnx.TensorProto.FLOAT)),
}
