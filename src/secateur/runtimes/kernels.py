"""Rewrites of a QDQ graph that keep its function, and let ONNX Runtime use faster kernels."""

from collections import defaultdict
from collections.abc import Iterable, MutableSequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_CHANNELS = 4  # the symmetric int8 convolution takes its input's channels so many at a time


def suit_kernels(proto: onnx.ModelProto) -> None:
    rewriter = _Rewriter(proto)
    for node in list(proto.graph.node):
        if node.op_type == "Conv":
            rewriter.pad_stem(node)
        elif node.op_type == "AveragePool":
            rewriter.pool_by_convolution(node)


def input_names(
    operands: Iterable[str | np.ndarray], prefix: str, stored: MutableSequence[onnx.TensorProto]
) -> list[str]:
    """A new node's inputs. Those that are arrays get a name, and are added to `stored`."""
    names = []
    for place, operand in enumerate(operands):
        if not isinstance(operand, str):
            stored.append(numpy_helper.from_array(operand, f"{prefix}.{place}"))
        names.append(operand if isinstance(operand, str) else stored[-1].name)
    return names


class _Rewriter:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto, self._graph = proto, proto.graph
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._makers = {name: node for node in proto.graph.node for name in node.output}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for node in proto.graph.node:
            for name in node.input:
                self._readers[name].append(node.op_type)
        for output in proto.graph.output:
            self._readers[output.name].append("output")
        self._widths: dict[str, int] = {}

    def pad_stem(self, conv: onnx.NodeProto) -> None:
        """A blank fourth channel saves a convolution on an image a third of its time."""
        image, weight = (self._only(name, "DequantizeLinear") for name in conv.input[:2])
        rounding = image and self._only(image.input[0], "QuantizeLinear")
        if not (rounding and weight) or _attributes(conv).get("group", 1) > 1:
            return
        stored = self._stored.get(weight.input[0])
        if stored is None or len(stored.dims) != 4 or stored.dims[1] >= _CHANNELS:
            return
        blank = _CHANNELS - stored.dims[1]
        codes = np.pad(numpy_helper.to_array(stored), [(0, 0), (0, blank), (0, 0), (0, 0)])
        stored.CopyFrom(numpy_helper.from_array(codes, stored.name))
        pads = np.array([0, 0, 0, 0, 0, blank, 0, 0], np.int64)
        rounding.input[0] = self._before(rounding, "Pad", rounding.input[0], pads)

    def pool_by_convolution(self, pool: onnx.NodeProto) -> None:
        """The integer kernel of a depthwise convolution is ten times as fast as the pool's."""
        source, options = self._makers.get(pool.input[0]), _attributes(pool)
        rounded = source and source.op_type == "DequantizeLinear"
        if not rounded or self._readers[pool.output[0]] != ["QuantizeLinear"]:
            return
        skips_padding = any(options.get("pads", ())) and not options.get("count_include_pad")
        uneven = options.get("ceil_mode") or options.get("auto_pad", b"NOTSET") != b"NOTSET"
        if skips_padding or uneven or not (width := self._width(pool.input[0])):
            return
        window = options["kernel_shape"]
        ones, share = np.ones((width, 1, *window), np.int8), np.array(1 / prod(window), np.float32)
        weight = self._before(pool, "DequantizeLinear", ones, share, np.array(0, np.int8))
        kept = {key: options[key] for key in ("strides", "pads", "dilations") if key in options}
        inputs = [pool.input[0], weight]
        pool.CopyFrom(helper.make_node("Conv", inputs, pool.output, pool.name, group=width, **kept))

    def _only(self, name: str, op: str) -> onnx.NodeProto | None:
        """The node that makes a value, if it is such an operator and has one reader."""
        maker = self._makers.get(name)
        return maker if maker and maker.op_type == op and len(self._readers[name]) == 1 else None

    def _width(self, name: str) -> int:
        """A map's channels, or 0 where they are not known."""
        if not self._widths:
            inferred = onnx.shape_inference.infer_shapes(self._proto, data_prop=True)
            shapes = {v.name: v.type.tensor_type.shape.dim for v in inferred.graph.value_info}
            self._widths = {v: dims[1].dim_value for v, dims in shapes.items() if len(dims) > 2}
        return self._widths.get(name, 0)

    def _before(self, node: onnx.NodeProto, op: str, *operands: str | np.ndarray) -> str:
        """Insert an operator in front of a node, and give its result's name."""
        result = f"{node.output[0]}.{op}"
        inputs = input_names(operands, result, self._graph.initializer)
        index = next(i for i, other in enumerate(self._graph.node) if other.output == node.output)
        self._graph.node.insert(index, helper.make_node(op, inputs, [result]))
        return result


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
