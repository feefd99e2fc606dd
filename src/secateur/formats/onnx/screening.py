"""Refusing the ONNX files that cannot be read, and bringing the rest to one plain form."""

import heapq
import re
from collections.abc import Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, numpy_helper

from secateur.formats.onnx.files import all_tensors
from secateur.formats.onnx.rules import RULES
from secateur.model.limits import MAX_NODES, check_limit
from secateur.spec.errors import InvalidModelError

OLDEST_OPSET = 11
STANDARD_DOMAINS = ("", "ai.onnx")

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)

# Kinds of operator that will never be read, with what to export instead.
_REFUSED = {
    r"(?i)quantize|^QLinear|Integer|NBits|^QGemm|^QAttention": (
        "it is already quantised ({}); send the float file that it was made from, and let the "
        "`quantize` step make int8"
    ),
    r"NonMaxSuppression|NMS|DetectionOutput|DetectionPostProcess": (
        "it has non-maximum suppression inside ({}); export it without, so that it ends in boxes "
        "and scores (for Ultralytics, leave `nms` out)"
    ),
    r"^(If|Loop|Scan|SequenceMap)$": (
        "it has control flow ({}); export it by tracing, with a fixed height and width and "
        "without its post-processing, as torch.onnx.export(model.eval(), (example,), path) does"
    ),
}


def screen(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """The model in standard operators and float32, with notes on what that changed."""
    if not OLDEST_OPSET <= (opset := opset_of(model)) <= onnx.defs.onnx_opset_version():
        raise InvalidModelError(
            f"its opset is {opset}, and {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are "
            "read; export it again with opset 17, or convert it with "
            "onnx.version_converter.convert_version(model, 17)"
        )
    if model.functions:
        check_limit("nodes in its graph", _inlined_length(model), MAX_NODES)
        model = onnx.inliner.inline_local_functions(model)
    _check_operators(model.graph.node)
    if model.graph.sparse_initializer or any(
        attribute.HasField("sparse_tensor") or attribute.HasField("g")
        for node in model.graph.node
        for attribute in node.attribute
    ):
        raise InvalidModelError("it holds sparse tensors or subgraphs; export it with dense ones")
    model.ClearField("functions")
    _sort_nodes(model.graph)
    model.graph.ClearField("value_info")  # often stale, and shapes are inferred anew
    halved = any(_type_of(each) in _OTHER_FLOATS for each in model.graph.input)
    _to_float32(model)
    return model, ["Converted to float32, which is also what its files take and give."] * halved


def opset_of(model: onnx.ModelProto) -> int:
    return max((i.version for i in model.opset_import if i.domain in STANDARD_DOMAINS), default=0)


def _check_operators(nodes: Iterable[onnx.NodeProto]) -> None:
    lacking: dict[str, list[str]] = {}
    for place, node in enumerate(nodes):
        standard = node.domain in STANDARD_DOMAINS
        if not standard or node.op_type not in RULES:
            name = node.op_type if standard else f"{node.domain}.{node.op_type}"
            lacking.setdefault(name, []).append(node.name or f"#{place}")

    def spell(names: Iterable[str]) -> str:
        return "; ".join(
            f"{name:.80} in node {lacking[name][0]!r:.120}"
            + (f" and {len(lacking[name]) - 1} more" if lacking[name][1:] else "")
            for name in list(names)[:50]
        )

    for pattern, message in _REFUSED.items():
        if found := [name for name in lacking if re.search(pattern, name)]:
            raise InvalidModelError(message.format(spell(found)))
    if lacking:
        raise InvalidModelError(
            f"it has operators that are not read: {spell(lacking)}. Export the network without "
            "its post-processing and before any runtime's optimiser, or give its PyTorch module "
            "to secateur.capture"
        )


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Each after those that it reads, and otherwise as they were. Converters append their casts."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    reads = {
        place: [makers[name] for name in node.input if name in makers]
        for place, node in enumerate(nodes)
    }
    sorter, ready, order = TopologicalSorter(reads), list[int](), []
    try:
        sorter.prepare()
    except CycleError as error:
        raise InvalidModelError("its nodes form a cycle; export it again") from error
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(place := heapq.heappop(ready))
        sorter.done(place)
    if order != sorted(order):
        graph.node.extend([nodes[place] for place in order])
        del graph.node[: len(nodes)]


def _inlined_length(model: onnx.ModelProto) -> int:
    """Counted beforehand, since functions that call each other twice over grow exponentially."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    @cache
    def length(key: tuple[str, str, str]) -> int:
        return total(bodies[key]) if key in bodies else 1

    def total(nodes: Iterable[onnx.NodeProto]) -> int:
        nodes = list(nodes)
        if any(a.HasField("g") or a.graphs for node in nodes for a in node.attribute):
            _check_operators(n for n in nodes if (n.domain, n.op_type, n.overload) not in bodies)
            raise InvalidModelError("it passes subgraphs to functions; export it by tracing")
        return 1 + sum(length((node.domain, node.op_type, node.overload)) for node in nodes)

    return total(model.graph.node)


def _type_of(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _to_float32(model: onnx.ModelProto) -> None:
    for tensor in all_tensors(model):
        if tensor.data_type in _OTHER_FLOATS:
            single = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(single, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        if _type_of(value) in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "stash_type") and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
