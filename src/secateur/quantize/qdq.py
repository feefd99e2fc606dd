"""Turning a float ONNX graph into ONNX Runtime's QDQ form, with some layers left as they are."""

import platform
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, TensorsData
from torch import Tensor

from secateur.cost.macs import PRODUCTS
from secateur.data.batch import Batch
from secateur.host import cpu_info
from secateur.model.inputs import real_positions
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.runtimes.ort import feeds, onnx_file, open_session

Ranges = Mapping[str, tuple[float, float]]
"""The least and the greatest value that each tensor is to hold."""

_PRODUCTS = ("Gemm", "MatMul")
_WEIGHTED = ("Conv", "ConvTranspose", *_PRODUCTS)
# Between two int8 convolutions these stay in int8 too, which saves converting there and back.
_GLUE = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "Add", "Mul", "Concat", "Pad", "Slice"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)
_EXTREME = 0.9  # of images fit their range whole; the rest lose a few outlying values


class FloatGraph:
    """A model as ONNX, with its batch norms folded into the layers before them."""

    def __init__(self, model: Model, *, checked: bool = True) -> None:
        proto = onnx.load_from_string(file := onnx_file(model, checked=checked))
        self.size = len(file)
        names = _name_layers(model, proto)
        self._proto = onnx.shape_inference.infer_shapes(_fold(proto))
        self._layer_of = {
            node.name: names.get(node.name.removesuffix("/MatMulAddFusion"), node.name)
            for node in _weighted_nodes(self._proto)
        }
        self.layers = list(dict.fromkeys(self._layer_of.values()))
        stored = {tensor.name for tensor in self._proto.graph.initializer}
        nodes = self._int8_nodes(self.layers)
        self.tensors = sorted({t for n in nodes for t in (*n.input, *n.output) if t} - stored)

    def calibrate(self, batches: Iterable[Batch]) -> Ranges:
        given = {each.name for each in self._proto.graph.input}
        if not (inner := [name for name in self.tensors if name not in given]):
            return {}
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        shown = {output.name for output in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in inner if n not in shown)
        session = open_session(proto.SerializeToString())
        extremes = defaultdict(list)
        for sample in (batch[row : row + 1] for batch in batches for row in range(len(batch))):
            values = feeds(session, sample.inputs)
            values |= zip(inner, session.run(inner, values), strict=True)
            for name in self.tensors:
                value = _without_padding(torch.as_tensor(values[name]), sample)
                extremes[name].append((-value.min().item(), value.max().item()))
        reach = {name: np.quantile(seen, _EXTREME, axis=0) for name, seen in extremes.items()}
        return {name: (-low, high) for name, (low, high) in reach.items()}

    def quantize(self, layers: Collection[str], ranges: Ranges) -> bytes:
        """A file with these layers in int8: weights by output channel, activations as uint8."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        if not (nodes := self._int8_nodes(layers)):
            return proto.SerializeToString()
        bounds = {name: tuple(np.array(v, np.float32) for v in r) for name, r in ranges.items()}
        quantizer = QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=_saturates(),
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=[*_WEIGHTED, *_GLUE],
            # Products feed norms, softmaxes and the user, none of which run in int8.
            extra_options={"OpTypesToExcludeOutputQuantization": list(_PRODUCTS)},
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        return quantizer.model.model.SerializeToString()

    def _int8_nodes(self, layers: Collection[str]) -> list[onnx.NodeProto]:
        graph = self._proto.graph
        chosen = [node for node in graph.node if self._layer_of.get(node.name) in layers]
        convolutions = [node for node in chosen if node.op_type not in _PRODUCTS]
        int8 = {name for node in convolutions for name in (node.input[0], node.output[0])}
        for node in graph.node:
            operands = node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1]
            if node.op_type in _GLUE and int8.issuperset(operands):
                chosen.append(node)
                int8.update(node.output)
        return chosen


def _without_padding(value: Tensor, sample: Batch) -> Tensor:
    if sample.mask is None or value.ndim < 2 or not sample.mask.any():
        return value
    channels = -1 if sample.mask.shape[1] in value.shape[:2] else 1
    real = real_positions(sample.mask, value.shape, (2 * len(value), *value.shape[1:]), channels)
    return value if real is None else value.masked_select(real)


def _weighted_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [n for n in proto.graph.node if n.op_type in _WEIGHTED and n.input[1] in stored]


def _name_layers(model: Model, proto: onnx.ModelProto) -> dict[str, str]:
    """The layer of each ONNX node that has weights. Exporters rename nodes but keep their order."""
    graph = model.graph
    layers = [
        model.layer_of(node)
        for node in graph.nodes
        if (node.kind in CONVOLUTIONS or node.kind in PRODUCTS)
        and node.name in graph.activations
        and not graph.is_activation(node[PRODUCTS.get(node.kind, ("", "weight"))[1]])
    ]
    nodes = [node.name for node in _weighted_nodes(proto)]
    return dict(zip(nodes, layers, strict=True)) if len(nodes) == len(layers) else {}


def _fold(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic optimisations, which use only standard operators."""
    with TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        open_session(proto.SerializeToString(), threads=1, options=options)
        folded = onnx.load(path)
    # It lists every domain that it knows, which other runtimes would refuse.
    del folded.opset_import[:]
    folded.opset_import.extend(proto.opset_import)
    for index, node in enumerate(folded.graph.node):
        node.name = node.name or f"node {index}"
    return folded


def _saturates() -> bool:
    """Without VNNI, x86 sums pairs of products in 16 bits, so weights must keep to 7."""
    return platform.machine().lower() in ("x86_64", "amd64") and "vnni" not in cpu_info("flags")
