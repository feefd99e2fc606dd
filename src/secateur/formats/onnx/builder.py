"""What an operator's rule works with: the ONNX node, and the ATen graph that is being built.

ONNX computes shapes with tensors, and our graph has none of that arithmetic. So the graph runs
as it is built, on a few *probes*: inputs that differ in one free dimension each. What depends on
the inputs' values runs on meta tensors, and all else for real. A result that is equal in every
probe is a constant, and a number that differs is fitted as a `Size`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from math import gcd
from typing import Any

import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from secateur.model import operators
from secateur.model.execution import Interpreter
from secateur.model.graph import Device, Node, Size, Stored, Value, leaves, map_leaves
from secateur.model.inputs import Inputs
from secateur.model.limits import MAX_ACTIVATION_BYTES, MAX_NODES, MAX_PIECES, check_limit

Ref = Value | Stored

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


class UnsupportedError(Exception):
    """A use of a known operator that its rule does not cover. The text completes "it has"."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def dtype_of(element_type: int) -> torch.dtype:
    require(element_type in DTYPES, f"values of type {TensorProto.DataType.Name(element_type)}")
    return DTYPES[element_type]


def tensor_of(proto: TensorProto) -> Tensor:
    dtype_of(proto.data_type)
    return torch.from_numpy(numpy_helper.to_array(proto).copy())


@dataclass(frozen=True)
class Op:
    """One ONNX node, with its inputs already in our graph."""

    inputs: list[Any]
    named: Mapping[str, Any]
    """Attributes with their defaults, and inputs under their names in the operator's schema."""
    outputs: int
    opset: int

    def __getitem__(self, name: str) -> Any:
        """None where it is absent. Opsets turn attributes into inputs, so this finds either."""
        return self.named.get(name)

    @property
    def x(self) -> Any:
        return self.inputs[0]


Rule = Callable[["GraphBuilder", Op], Any]
"""Adds an operator's nodes, and gives its result, or a tuple of them. A list is one sequence."""


class GraphBuilder:
    def __init__(self, names: Sequence[str], probes: Sequence[Inputs], allowance: int) -> None:
        """`allowance` is how many bytes of constants may be stored or computed."""
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.labels: dict[str, str] = {}
        """The file's name for each constant that has one."""
        self.scope = ""
        self.batch_is_fixed = len({probe[0].shape[:1] for probe in probes}) == 1
        self._metas: dict[str, Tensor] = {}
        self._transposes: dict[Ref, Ref] = {}
        self._allowance, self._spent = allowance, 0
        self._shapes, self._known = [], []
        for probe in probes:
            inputs = {name: x.to("meta") for name, x in zip(names, probe, strict=True)}
            sizes = {name: x.shape for name, x in inputs.items()}
            self._shapes.append(Interpreter(inputs, self._metas.__getitem__, sizes, _META))
            self._known.append(Interpreter({}, self.tensors.__getitem__, sizes, _CPU))

    @property
    def shapes(self) -> Interpreter:
        """Every value as a meta tensor, in the first probe."""
        return self._shapes[0]

    def call(self, op: str, *args: Any, **kwargs: Any) -> Any:
        """The result of an ATen call: a constant where it is one, and otherwise a new node's."""
        node = self._node(op, args, kwargs)
        if not self._known[0].values.keys() >= set(node.sources):
            return self._append(node)
        varies = node.sources or any(isinstance(leaf, Size) for leaf in leaves(node.args))
        results = []
        for known, shapes in zip(self._known[: None if varies else 1], self._shapes, strict=False):
            self.spend(sum(meta.nbytes for meta in leaves(shapes.values[node.name])))
            results.append(known.call(node))
        if all(_equal(results[0], other) for other in results[1:]):
            stored = [ref.name for ref in node.operands if ref.name in self.labels]
            label = self.labels[stored[0]] if len(stored) == 1 else None
            folded = map_leaves(lambda tensor: self._store(tensor, label), results[0])
            return folded if isinstance(folded, Stored) else list(folded)
        for known, result in zip(self._known, results, strict=True):
            known.values[node.name] = result
        return self._append(node)

    def emit(self, op: str, *args: Any, **kwargs: Any) -> Any:
        """As `call`, but never folded."""
        return self._append(self._node(op, args, kwargs))

    def constant(self, values: Any, label: str | None = None) -> Stored:
        tensor = torch.as_tensor(values)
        self.spend(tensor.nbytes)
        return self._store(tensor, label)

    def spend(self, nbytes: int) -> None:
        self._spent += nbytes
        check_limit("bytes of constants, for a file of its size", self._spent, self._allowance)

    def shape(self, ref: Ref) -> tuple[int, ...]:
        """In the first probe."""
        return tuple(self.shapes[ref].shape)

    def rank(self, ref: Ref) -> int:
        return self.shapes[ref].ndim

    def dtype(self, ref: Ref) -> torch.dtype:
        return self.shapes[ref].dtype

    def sizes(self, ref: Ref) -> list[int | Size]:
        """The shape for any input."""
        shapes = (env[ref].shape for env in self._shapes)
        return [self._fit(lengths) for lengths in zip(*shapes, strict=True)]

    def numbers(self, given: Any) -> list[Any]:
        """An attribute's or a tensor's values, flat. Those that follow the inputs are sizes."""
        if not isinstance(given, Ref):
            return list(given or ())
        known = isinstance(given, Stored) or given.name in self._known[0].values
        require(known, "a size or an option that depends on the input's values")
        check_limit("values in a list of sizes", self.shapes[given].numel(), MAX_PIECES)
        lists = (env[given].flatten().tolist() for env in self._known)
        return [self._fit(values) for values in zip(*lists, strict=True)]

    def fixed(self, given: Any) -> list[Any]:
        """As `numbers`, where no size will do."""
        numbers = self.numbers(given)
        require(not any(isinstance(n, Size) for n in numbers), "an option that follows a free size")
        return numbers

    def number(self, given: Any) -> Any:
        return self.numbers(given)[0] if isinstance(given, Ref) else given

    def full(self, size: Sequence[int | Size], value: Any, dtype: torch.dtype) -> Any:
        return self.call("full", list(size), value, dtype=dtype, device=Device.INPUT)

    def transposed(self, ref: Ref) -> Any:
        """The same result for every use, so that a shared weight stays shared."""
        if ref not in self._transposes:
            self._transposes[ref] = self.call("t", ref)
        return self._transposes[ref]

    def _node(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        op = op if "." in op else f"{op}.default"
        name = f"{op.partition('.')[0].strip('_')}_{len(self.shapes.values)}"
        node = Node(name, op, operators.bind(op, args, kwargs), self.scope)
        check_limit("nodes in its graph", len(self.shapes.values), 4 * MAX_NODES)
        operators.check(node)
        for env in self._shapes:
            result = env.values[name] = env.call(node)
            size = sum(meta.nbytes for meta in leaves(result))
            check_limit("bytes of activations", size, MAX_ACTIVATION_BYTES)
        return node

    def _append(self, node: Node) -> Any:
        self.nodes.append(node)
        result = self.shapes.values[node.name]
        value = Value(node.name)
        if isinstance(result, Tensor):
            return value
        return [replace(value, item=item) for item in range(len(result))]

    def _store(self, tensor: Tensor, label: str | None) -> Stored:
        name = f"constant{len(self.tensors)}"
        self.tensors[name], self._metas[name] = tensor, tensor.to("meta")
        if label:
            self.labels[name] = label
        return Stored(name)

    def _fit(self, values: Sequence[Any]) -> Any:
        """A number that has these values in the probes, as a product of terms `a * size + b`."""
        first = values[0]
        scale, factors = Fraction(1), []
        for value, env in zip(values[1:], self._shapes[1:], strict=True):
            if value == first:
                continue
            require(isinstance(first, int) and first, "a value that follows a free size")
            size = self._changed_size(env)
            here, there = (size.at(probe.input_shapes) for probe in (self.shapes, env))
            slope, offset = value - first, first * there - value * here
            common = gcd(slope, offset)
            term = size.scaled(slope // common)
            factors.append(Size("add", (term, offset // common)) if offset else term)
            scale /= factors[-1].at(self.shapes.input_shapes)
        if not factors:
            return first
        scale *= first
        product = reduce(lambda left, right: Size("mul", (left, right)), factors)
        return product.scaled(scale.numerator, scale.denominator)

    def _changed_size(self, probe: Interpreter) -> Size:
        return next(
            Size("dim", (name, axis))
            for name, shape in probe.input_shapes.items()
            for axis, length in enumerate(shape)
            if length != self.shapes.input_shapes[name][axis]
        )


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return tensor_of(value)
    return value.decode() if isinstance(value, bytes) else value


def _equal(first: Any, second: Any) -> bool:
    ours, theirs = list(leaves(first)), list(leaves(second))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


_META, _CPU = torch.device("meta"), torch.device("cpu")
