"""Patterns around a layer in the graph: its batch norm, its activation and its residual sum."""

from dataclasses import dataclass, replace

from torch import Tensor

from secateur.channels.weighted_layers import WeightedLayer
from secateur.model import operators
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, Value


@dataclass(frozen=True)
class Branch:
    """The end of a residual branch: a layer, perhaps a batch norm and dropout, and then a sum."""

    nodes: list[Node]
    join: Node
    shortcut: Value


def following_norm(graph: Graph, reader: WeightedLayer) -> Node | None:
    """The batch norm, with running statistics, that alone reads the layer's output channels."""
    node = _only_user(graph, reader.node)
    if node is None or node.kind != "batch_norm" or node["training"]:
        return None
    fixed = not any(map(graph.is_activation, node.operands[1:]))
    return node if fixed and (reader.convolves or reader.rank == 2) else None


def intercept_of(graph: Graph, reader: WeightedLayer) -> tuple[str, float] | None:
    """The tensor that can shift the layer's output, and the sign with which it does."""
    bias = reader.node.args.get("bias")
    if graph.is_private(bias):
        return bias.name, 1
    norm = following_norm(graph, reader)
    if norm and graph.is_private(norm["running_mean"]):
        return norm["running_mean"].name, -1
    return None


def norm_affine(norm: Node, env: Interpreter) -> tuple[Tensor, Tensor]:
    """What a batch norm multiplies each channel by, and what it then adds."""
    scale = (env[norm["running_var"]] + norm["eps"]).rsqrt()
    scale = scale if norm["weight"] is None else scale * env[norm["weight"]]
    shift = -scale * env[norm["running_mean"]]
    return scale, shift if norm["bias"] is None else shift + env[norm["bias"]]


def is_rectified(graph: Graph, node: Node) -> bool:
    """Whether a ReLU alone reads the node, so that all its negative values are as good as equal."""
    user = _only_user(graph, node)
    return user is not None and (user.kind in ("relu", "relu6") or user.args.get("min_val") == 0)


def find_branches(
    graph: Graph, shapes: Interpreter, readers: list[WeightedLayer]
) -> dict[str, Branch]:
    """By the name of the layer's node. Where two branches meet in a sum, the later one counts."""
    if any(map(operators.mutates, graph.nodes)):
        return {}  # `shortcuts_first` could change what such a graph computes
    by_join = {}
    for reader in readers:
        nodes = [node for node in (reader.node, following_norm(graph, reader)) if node]
        while (user := _only_user(graph, nodes[-1])) and "dropout" in user.kind:
            nodes.append(user)
        if user and user.op == "add.Tensor" and user["alpha"] == 1:
            end = Value(nodes[-1].name)
            other = user["other"] if user["self"] == end else user["self"]
            if (
                other != end
                and graph.is_activation(other)
                and shapes[other].shape == shapes[end].shape
            ):
                by_join[user.name] = Branch(nodes, user, other)
    return {branch.nodes[0].name: branch for branch in by_join.values()}


def shortcuts_first(graph: Graph, branches: dict[str, Branch]) -> Graph:
    """The same graph with each branch's end moved down to its sum, behind its shortcut."""
    moved = {node.name for branch in branches.values() for node in branch.nodes}
    before = {branch.join.name: branch.nodes for branch in branches.values()}
    order = []
    for node in graph.nodes:
        if node.name not in moved:
            order += [*before.get(node.name, ()), node]
    return replace(graph, nodes=tuple(graph.by_name[node.name] for node in order))


def _only_user(graph: Graph, node: Node) -> Node | None:
    users = graph.users[node.name]
    return users[0] if len(users) == 1 and Value(node.name) not in graph.outputs else None
