"""The kinds of work that a model's time goes into, each of which hardware does at its own rate."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from secateur.cost.macs import node_macs
from secateur.model.graph import Node, Stored, Value, leaves
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import SHAPE_BATCH, Model

USUAL_RATES = {
    "kernel": 1.0,
    "matrix": 1.1,
    "depthwise": 4.0,
    "weights": 5.0,
    "features": 8.0,
    "elementwise": 4.0,
    "calls": 30_000.0,
}
"""The rough cost of each kind on a CPU, in MACs of a convolution: where a fit starts from.

The first three are MACs. Then come the weights that are read, the values that layers write, the
values that other operators write, and a fixed cost for each operator.
"""

# Runtimes fold these into the layer before them, or only look at the same memory in another way.
_FREE = {"batch_norm", "relu", "relu6", "hardtanh", "dropout", "reshape", "flatten", "size"}


class Work(NamedTuple):
    node: str
    kind: str
    amount: float
    """For one input."""
    grows_with: Node | Value | Stored | None
    """The node whose MACs it is, or the tensor whose size it is."""

    @property
    def name(self) -> str:
        return f"{self.node} {self.kind}"


def itemise(model: Model) -> Iterator[Work]:
    graph, macs = model.graph, node_macs(model)
    for node in graph.nodes:
        if node.name not in graph.activations or node.kind in _FREE:
            continue
        yield Work(node.name, "calls", 1, None)
        if node.name in macs:
            yield Work(node.name, _kind_of_macs(model, node), macs[node.name], node)
            for ref in node.operands:
                if not graph.is_activation(ref):
                    yield Work(node.name, "weights", model.shapes[ref].numel(), ref)
        results = model.shapes.values[node.name]
        several = isinstance(results, list | tuple)
        for item, result in enumerate(leaves(results)):
            kind = "features" if node.name in macs else "elementwise"
            value = Value(node.name, item if several else None)
            yield Work(node.name, kind, result.numel() / SHAPE_BATCH, value)


def _kind_of_macs(model: Model, node: Node) -> str:
    if node.kind not in CONVOLUTIONS:
        return "matrix"
    _, inputs, *kernel = model.shapes[node["weight"]].shape
    if node["groups"] > 1 and inputs == 1:
        return "depthwise"
    return "kernel" if prod(kernel) > 1 else "matrix"
