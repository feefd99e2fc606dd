"""From an ONNX graph to ours: each node by its rule, then fusion, then names."""

from collections.abc import Sequence
from typing import Any

import onnx
from torch import Tensor

from secateur.formats.onnx.builder import (
    GraphBuilder,
    Op,
    UnsupportedError,
    attribute_value,
    require,
    tensor_of,
)
from secateur.formats.onnx.fusion import fuse
from secateur.formats.onnx.naming import name_tensors, scope_of
from secateur.formats.onnx.rules import RULES
from secateur.formats.onnx.screening import opset_of
from secateur.model.graph import Graph, Stored, Value
from secateur.model.inputs import Inputs
from secateur.model.limits import MAX_EXPANSION, MAX_TENSOR_BYTES
from secateur.model.validation import malformed
from secateur.spec.errors import InvalidModelError

_SPARE_BYTES = 2**29
"""Room for the masks and grids that even a small file may compute."""


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def convert(
    model: onnx.ModelProto, names: Sequence[str], probes: Sequence[Inputs]
) -> tuple[Graph, dict[str, Tensor]]:
    """The graph and tensors of a screened model, whose inputs get `names`.

    Each probe after the first differs from it in one dimension, which stays free.
    """
    allowance = min(MAX_TENSOR_BYTES, _SPARE_BYTES + MAX_EXPANSION * model.ByteSize())
    builder, opset = GraphBuilder(names, probes, allowance), opset_of(model)
    values: dict[str, Any] = {"": None}
    values |= {v.name: Value(n) for v, n in zip(real_inputs(model.graph), names, strict=True)}
    read = {name for node in model.graph.node for name in node.input if name}
    read |= {output.name for output in model.graph.output}
    place = "an initializer"
    try:
        for tensor in model.graph.initializer:
            values[tensor.name] = builder.constant(tensor_of(tensor), tensor.name)
        for index, node in enumerate(model.graph.node):
            place = f"{node.op_type} node {node.name or f'#{index}'!r:.120}"
            with malformed(place):
                builder.scope = scope_of(node)
                values |= _convert_node(builder, node, values, opset)
            require(values.keys() >= read.intersection(node.output), "an optional output")
    except (UnsupportedError, InvalidModelError) as error:
        cause = error if isinstance(error, UnsupportedError) else error.__cause__
        if not isinstance(cause, UnsupportedError):
            raise
        raise InvalidModelError(
            f"{place} has {cause}, which is not read; export the network without that step, or "
            "give its PyTorch module to secateur.capture"
        ) from error

    results = [values[output.name] for output in model.graph.output]
    results = [builder.emit("clone", r) if isinstance(r, Stored) else r for r in results]
    output = results[0] if len(results) == 1 else tuple(results)
    graph = fuse(Graph(tuple(builder.nodes), output, {}, inputs=tuple(names)), builder)
    return name_tensors(graph, builder)


def _convert_node(
    builder: GraphBuilder, node: onnx.NodeProto, values: dict[str, Any], opset: int
) -> dict[str, Any]:
    schema = onnx.defs.get_schema(node.op_type, opset)
    inputs = [values[name] for name in node.input]
    named = {
        name: attribute_value(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    }
    named |= {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    named |= {formal.name: given for formal, given in zip(schema.inputs, inputs, strict=False)}
    made = RULES[node.op_type](builder, Op(inputs, named, len(node.output), opset))
    results = made if isinstance(made, tuple) else (made,)
    return {name: result for name, result in zip(node.output, results, strict=False) if name}
