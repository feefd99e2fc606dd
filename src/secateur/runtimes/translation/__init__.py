"""A graph of the common operators as ONNX, node for node.

torch's exporter traces the model twice more and takes seconds; a graph is already flat and has
its shapes, so this takes milliseconds. Whatever it does not know goes to torch's exporter.
"""

from collections.abc import Sequence

import onnx

from secateur.model.graph import Value
from secateur.model.module import Model
from secateur.runtimes.translation import arithmetic, layers, movement, recurrent
from secateur.runtimes.translation.unread import without_unread_positions
from secateur.runtimes.translation.writer import OPSET, Writer

__all__ = ["OPSET", "translate"]

_RULES = layers.RULES | arithmetic.RULES | movement.RULES | recurrent.RULES


def translate(model: Model, output_names: Sequence[str]) -> onnx.ModelProto:
    """Raises NotImplementedError for an operator, or a use of one, that has no rule here."""
    model = without_unread_positions(model)
    writer = Writer(model)
    for node in model.graph.nodes:
        writer.add(node, _RULES.get(node.kind))
    graph = writer.proto.graph
    graph.input.extend(writer.declare(Value(name), name) for name in model.graph.inputs)
    for value, name in zip(model.graph.outputs, output_names, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [writer.name(value)], [name]))
        graph.output.append(writer.declare(value, name))
    return writer.proto
