"""Storing an exported graph's rounded weights in the few bits that they need.

Exporters rename, merge and transpose weights, so each is recognised by its values. Nothing here
rounds a weight: it is only written in a narrower type.
"""

import zlib
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16

from secateur.model.quantization import Quantization, RoundedWeight
from secateur.runtimes.kernels import input_names, suit_kernels
from secateur.spec.runtimes import INT4_RUNTIME

_INT4_OPSET, _INT4_IR_VERSION = 21, 10
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_LEAST_HALVED = 128  # values; a Cast node takes more bytes than fewer would save

Array = NDArray[Any]


def narrow_weights(proto: onnx.ModelProto, quantization: Quantization) -> onnx.ModelProto:
    """The graph with its weights in their own types. It is changed in place."""
    if quantization.half_arithmetic:
        return _in_half(proto)
    _Narrower(proto, quantization).run()
    suit_kernels(proto)
    if any(tensor.data_type == TensorProto.INT4 for tensor in proto.graph.initializer):
        proto.ir_version = max(proto.ir_version, _INT4_IR_VERSION)
        proto.doc_string = f"Its 4-bit weights need ONNX Runtime {INT4_RUNTIME}."
        standard = next(opset for opset in proto.opset_import if not opset.domain)
        standard.version = max(standard.version, _INT4_OPSET)
    return proto


def unrounded_file(proto: onnx.ModelProto) -> bytes:
    """A graph that is not yet narrowed, with no activation rounded, to be compared closely."""
    graph = proto.graph
    del graph.value_info[:]
    nodes = deepcopy([*graph.node])  # and not the whole, whose weights may be large
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
    file = proto.SerializeToString()
    del graph.node[:]
    graph.node.extend(nodes)
    return file


class _Narrower:
    def __init__(self, proto: onnx.ModelProto, quantization: Quantization) -> None:
        self._graph, self._quantization = proto.graph, quantization
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._added: list[TensorProto] = []
        self._scales = {
            node.output[0]: numpy_helper.to_array(self._stored[node.input[1]])
            for node in proto.graph.node
            if node.op_type == "DequantizeLinear" and node.input[1] in self._stored
        }
        """Of each value that an integer kernel can read."""

    def run(self) -> None:
        graph, known = self._graph, dict(self._fingerprints())
        integer = self._quantization.precision == "int8"
        tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
        for name, tensor in self._stored.items():
            if tensor.data_type != TensorProto.FLOAT:
                continue
            values = numpy_helper.to_array(tensor)
            if found := known.get(_fingerprint(values)):
                write = self._for_integers if integer and name not in tables else self._for_floats
                write(name, *found)
            elif not integer and values.size >= _LEAST_HALVED and _fits_half(values):
                self._emit("Cast", values.astype(np.float16), output=name, to=TensorProto.FLOAT)
        for node in graph.node:
            if node.op_type in _PRODUCTS and self._scales.keys() >= {*node.input[:2]}:
                self._bias_for_integers(node)
        nodes = [*self._nodes, *graph.node]
        live = {name for node in nodes for name in node.input} | {o.name for o in graph.output}
        live -= {node.output[0] for node in self._nodes}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in live:
                del graph.initializer[index]
        graph.initializer.extend(self._added)
        for index, node in enumerate(self._nodes):
            graph.node.insert(index, node)
        del graph.value_info[:]

    def _fingerprints(self) -> Iterator[tuple[object, tuple[RoundedWeight, bool]]]:
        for weight in self._quantization.weights.values():
            values = weight.values().numpy()
            if values.ndim == 2:
                yield _fingerprint(values.T), (weight, True)
            yield _fingerprint(values), (weight, False)

    def _for_integers(self, name: str, weight: RoundedWeight, transposed: bool) -> None:
        """The QDQ form, which runtimes fuse with its reader into an integer kernel."""
        codes, scales = weight.codes.numpy(), weight.scales.numpy()[:, 0]
        operands = codes.T if transposed else codes, scales, np.zeros(len(scales), np.int8)
        self._emit("DequantizeLinear", *operands, output=name, axis=int(transposed))
        self._scales[name] = scales

    def _for_floats(self, name: str, weight: RoundedWeight, transposed: bool) -> None:
        """A cast and a product, which runtimes work out once, as they load the file."""
        codes = weight.codes.reshape(*weight.scales.shape, -1).numpy()
        if weight.limit <= 8:
            codes = codes.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
        factors = codes, weight.scales.numpy()[..., None]
        blocks = self._emit("Mul", *(self._emit("Cast", x, to=TensorProto.FLOAT) for x in factors))
        shape = np.array(weight.codes.shape, np.int64)
        if transposed:
            self._emit("Transpose", self._emit("Reshape", blocks, shape), output=name, perm=[1, 0])
        else:
            self._emit("Reshape", blocks, shape, output=name)

    def _bias_for_integers(self, node: onnx.NodeProto) -> None:
        if len(node.input) > 2 and node.input[2] in self._stored:
            scales = self._scales[node.input[0]] * self._scales[node.input[1]]
            bias = numpy_helper.to_array(self._stored[node.input[2]]).astype(np.float64)
            codes = np.rint(bias / scales).astype(np.int32)
            node.input[2] = self._emit("DequantizeLinear", codes, scales, axis=0)

    def _emit(self, op: str, *operands: str | Array, output: str = "", **attributes: Any) -> str:
        name = f"/.packed_{len(self._nodes)}"
        inputs = input_names(operands, name, self._added)
        self._nodes.append(helper.make_node(op, inputs, [output or name], **attributes))
        return output or name


def _in_half(proto: onnx.ModelProto) -> onnx.ModelProto:
    """fp16 throughout, but for the inputs, the outputs and the layers that were left in float."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    floats = [
        node.name
        for node in proto.graph.node
        if node.op_type in _PRODUCTS
        and node.input[1] in stored
        and not _fits_half(numpy_helper.to_array(stored[node.input[1]]))
    ]
    halved = ONNXModel(convert_float_to_float16(proto, keep_io_types=True, node_block_list=floats))
    halved.topological_sort()
    return halved.model


def _fits_half(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values, values.astype(np.float16))


def _fingerprint(values: Array) -> object:
    return values.shape, zlib.crc32(np.ascontiguousarray(values).data)
