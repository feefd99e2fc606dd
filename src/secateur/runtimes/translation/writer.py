"""What the rules write with: ONNX nodes, constants, types, and sizes that follow the inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from secateur.model.execution import Interpreter, infer_shapes
from secateur.model.graph import Node, Size, Stored, Value, leaves
from secateur.model.inputs import placeholders
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.errors import InvalidModelError

OPSET = 20
FREE = -1
"""In a shape, the length of an axis that follows the batch or a free dimension."""
TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.int64: onnx.TensorProto.INT64,
    torch.int32: onnx.TensorProto.INT32,
    torch.bool: onnx.TensorProto.BOOL,
}
_SIZE_OPS = {"sym_min": "Min", "sym_max": "Max"}

Rule = Callable[["Writer", Node], str | list[str]]
"""Writes one call, and returns the name of its result, or of each."""


def require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


class Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.probes = [model.shapes, *_shapes_at_other_sizes(model)]
        """Every value's shape at several sizes of the inputs, which shows what follows what."""
        self.fixed = Interpreter({}, model.tensors().__getitem__, {}, torch.device("cpu"))
        """The values that depend on no input, such as a standardised weight. They are stored."""
        self.names: dict[Value | Stored, str] = {Value(n): n for n in model.graph.inputs}
        self.proto = helper.make_model_gen_version(
            helper.make_graph([], "model", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="secateur",
        )
        self.nodes, self.initializers = self.proto.graph.node, self.proto.graph.initializer
        self.layer = ""
        self._sizes: dict[Size, str] = {}

    def add(self, node: Node, rule: Rule | None) -> None:
        sized = any(isinstance(leaf, Size) for leaf in leaves(node.args))
        if not sized and self.fixed.values.keys() >= set(node.sources):
            self.fixed.values[node.name] = self.fixed.call(node)
            return
        results = leaves(self.model.shapes.values[node.name])
        if rule is None or any(result.dtype not in TYPES for result in results):
            raise NotImplementedError(node.op)
        self.layer = self.model.layer_of(node)
        made = rule(self, node)
        if isinstance(made, str):
            self.names[Value(node.name)] = made
        else:
            self.names |= {Value(node.name, item): name for item, name in enumerate(made)}

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add one ONNX node, and return the name of its result."""
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        names = list(map(self.name, given))  # which may add nodes
        require(not any(isinstance(leaf, Size) for leaf in leaves(attributes)))
        name = f"/{self.layer}/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def name(self, argument: Any) -> str:
        """Numbers become float constants, and lists of numbers and sizes int64 vectors."""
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
            case list() if any(isinstance(size, Size) for size in argument):
                parts = [self._size(n) if isinstance(n, Size) else [n] for n in argument]
                return self.emit("Concat", *parts, axis=0)
        return self.typed(argument, torch.int64 if isinstance(argument, list) else torch.float32)

    def typed(self, argument: Any, dtype: torch.dtype) -> str:
        """A tensor, a size or a number, in this type."""
        require(dtype in TYPES)
        if isinstance(argument, Size):
            name, own = self.emit("Squeeze", self._size(argument)), torch.int64
        elif isinstance(argument, Value | Stored):
            name, own = self.name(argument), self.dtype(argument)
        else:
            return self.store(torch.tensor(argument, dtype=dtype))
        return name if own == dtype else self.emit("Cast", name, to=TYPES[dtype])

    def store(self, tensor: Tensor, name: str | None = None) -> str:
        name = name or f"/.constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(tensor.numpy(), name))
        return name

    def floor_divide(self, left: Any, right: Any) -> str:
        """Of integers, whose division in ONNX rounds toward zero."""
        return self.emit("Div", self.emit("Sub", left, self.emit("Mod", left, right)), right)

    def dtype(self, value: Value | Stored | Node) -> torch.dtype:
        return self.model.shapes[Value(value.name) if isinstance(value, Node) else value].dtype

    def axes(self, value: Value | Stored) -> list[tuple[int, ...]]:
        """Each axis's lengths in the probes. Axes whose lengths are equal there always are."""
        return list(zip(*(probe[value].shape for probe in self.probes), strict=True))

    def shape(self, value: Value | Stored) -> list[int]:
        """A value's shape, with `FREE` on the axes that follow the inputs."""
        return [lengths[0] if len({*lengths}) == 1 else FREE for lengths in self.axes(value)]

    def declare(self, value: Value, name: str) -> onnx.ValueInfoProto:
        dims = {
            lengths: dim
            for given, spec in zip(self.model.graph.inputs, self.model.card.signature, strict=True)
            for lengths, dim in zip(self.axes(Value(given)), spec.shape, strict=True)
        }
        sizes = zip(self.shape(value), self.axes(value), strict=True)
        shape = [dims.get(lengths) if size == FREE else size for size, lengths in sizes]
        require(self.dtype(value) in TYPES)
        return helper.make_tensor_value_info(name, TYPES[self.dtype(value)], shape)

    def _size(self, size: Size) -> str:
        """As a vector of one element."""
        if size not in self._sizes:
            if size.op == "dim":
                source, axis = size.args
                made = self.emit("Shape", source, start=axis, end=axis + 1 or None)
            else:
                terms = [self._size(n) if isinstance(n, Size) else [n] for n in size.args]
                if size.op == "floordiv":
                    made = self.floor_divide(*terms)
                else:
                    made = self.emit(_SIZE_OPS.get(size.op, size.op.title()), *terms)
            self._sizes[size] = made
        return self._sizes[size]


def _shapes_at_other_sizes(model: Model) -> Sequence[Interpreter]:
    """With a larger batch, and each free dimension at sizes that no other one has.

    A model may refuse some sizes: a text past its positions, or an image below its stride.
    """
    dims = [*enumerate(model.card.dims.items())]
    larger = {name: size * (2 + place) for place, (name, size) in dims}
    smaller = {name: 5 + 2 * place for place, (name, _) in dims}
    found = []
    for sizes in (larger, smaller) if dims else ({},):
        with suppress(InvalidModelError):
            inputs = placeholders(model.card, SHAPE_BATCH + 1, **sizes)
            if not dims or any(sizes[name] != size for _, (name, size) in dims):
                found.append(infer_shapes(model.graph, model.tensors(), inputs))
    require(found)
    return found
