"""Which activations are rounded to uint8, so that runtimes can fuse integer kernels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from secateur.model import operators
from secateur.model.editing import GraphEditor
from secateur.model.graph import Graph, Node, Value, map_leaves
from secateur.model.module import Model
from secateur.model.quantization import ROUND
from secateur.quantize.folding import WeightedCall, sole_reader

# Between two int8 layers these stay in int8 too, which saves converting there and back.
_COMPUTING = ("add", "mul", "cat", "leaky_relu", "sigmoid", "avg_pool2d", "adaptive_avg_pool2d")
_MOVING = (
    *("max_pool2d", "upsample_nearest2d", "pad", "constant_pad_nd", "slice", "select"),
    *("chunk", "split", "split_with_sizes", "unbind", "reshape", "flatten", "unflatten"),
    *("permute", "transpose", "contiguous", "clone", "dropout", "feature_dropout"),
)
_CLAMPS = ("relu", "relu6", "hardtanh")  # the range of the rounding after one does its work


@dataclass(frozen=True)
class ActivationGrid:
    """uint8 stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int


class Placement:
    """The rounded values of a model in which these layers are in int8."""

    def __init__(self, model: Model, layers: Collection[WeightedCall]) -> None:
        self._model, graph = model, model.graph
        self.owners: dict[Value, Value] = {}
        """For each rounded value, the one whose grid it has. Moving values keeps their grid."""
        self.touched: dict[str, set[Value]] = {}
        """For each node that reads rounded values, the grids that it reads and writes."""
        self._born: set[Value] = set()  # in int8, and so rounded for every reader
        by_node = {layer.node: layer for layer in layers if layer.multiplies}
        glue = _glue(graph, by_node.keys())
        for node in graph.nodes:
            if layer := by_node.get(node.name):
                self.touched[node.name] = {self.owners.setdefault(node.operand, node.operand)}
                if layer.convolves:  # a linear's kernel can give floats
                    self._add_result(node)
            elif node.name in glue and self.owners.keys() >= {*node.operands}:
                self.touched[node.name] = set()
                if node.kind in _COMPUTING:
                    self._add_result(node)
                else:
                    self.owners |= dict.fromkeys(self._results(node), self.owners[node.operand])
                    self._born.update(self._results(node))

    def apply(self, grids: Mapping[Value, ActivationGrid]) -> Graph:
        """The graph with a `ROUND` node on each of the values."""
        editor = GraphEditor(self._model)
        rounded: dict[Value, Value] = {}

        def round_once(value: Value) -> Value:
            if value not in rounded:
                grid = grids[self.owners[value]]
                rounded[value] = editor.call(ROUND, value, grid.scale, grid.zero_point, 0, 255)
            return rounded[value]

        for node in self._model.graph.nodes:
            wanted = self.owners if node.name in self.touched else self._born
            read = {v: round_once(v) for v in node.operands if isinstance(v, Value) and v in wanted}
            editor.append(_reading(node, read))
        for value in self._model.graph.outputs:
            if value in self._born:
                editor.redirect(value, round_once(value))
        return editor.finish().graph

    def _add_result(self, node: Node) -> None:
        after = sole_reader(self._model.graph, node.name)
        value = Value(after.name if after and after.kind in _CLAMPS else node.name)
        self.owners[value] = value
        self._born.add(value)
        self.touched[node.name].add(value)

    def _results(self, node: Node) -> list[Value]:
        made = self._model.shapes.values[node.name]
        if torch.is_tensor(made):
            return [Value(node.name)]
        return [Value(node.name, item) for item in range(len(made))]


def _reading(node: Node, replacements: Mapping[Value, Value]) -> Node:
    arguments = map_leaves(lambda leaf: replacements.get(leaf, leaf), dict(node.args))
    return node.with_args(**arguments)


def _glue(graph: Graph, layers: Collection[str]) -> set[str]:
    """The nodes that could run in int8 and lead to an int8 layer.

    What only leads out of the model stays float, so scores never share a grid with boxes.
    """
    if any(map(operators.mutates, graph.nodes)):
        return set()  # rounding copies a view, which would then miss a write
    found = set(layers)
    for node in reversed(graph.nodes):
        binary = node.kind not in ("add", "mul") or len(node.operands) == 2
        plain = node.args.get("alpha", 1) == 1 and not (
            "pad" in node.kind and node.args.get("value")
        )
        known = node.kind in (*_COMPUTING, *_MOVING, *_CLAMPS) and binary and plain
        if known and any(user.name in found for user in graph.users[node.name]):
            found.add(node.name)
    return {name for name in found if graph.by_name[name].kind not in _CLAMPS}
