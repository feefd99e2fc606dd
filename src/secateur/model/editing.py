"""Making a new model from an old one, node by node, with every new shape known on the way."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, Role, Stored, Value, map_leaves
from secateur.model.inputs import placeholders
from secateur.model.module import SHAPE_BATCH, Model

_ADDED = "_added_"


class GraphEditor:
    """Collects the nodes of the new graph in running order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # The lambda must not hold `self`: such a cycle keeps the weights until a full collection.
        self.tensors = tensors = model.tensors()
        self.shapes = Interpreter.start(
            model.graph,
            placeholders(model.card, SHAPE_BATCH),
            lambda name: tensors[name].to("meta"),
        )
        """Of the new graph, as far as it has come."""
        self._nodes: list[Node] = []
        self._roles = dict(model.graph.roles)
        self._replacements: dict[Value, Value] = {}
        self._numbers = count()

    def redirect(self, old: Value, new: Value) -> None:
        """Have the nodes that are still to come, and the output, read `new` in place of `old`."""
        self._replacements[old] = new

    def current(self, argument: Any) -> Any:
        """An argument of the old graph, or a tree of them, as it is called in the new one."""
        return map_leaves(
            lambda leaf: self._replacements.get(leaf, leaf) if isinstance(leaf, Value) else leaf,
            argument,
        )

    def rewired(self, node: Node) -> Node:
        return node.with_args(**self.current(dict(node.args)))

    def append(self, node: Node) -> Value:
        self.shapes.values[node.name] = self.shapes.call(node)
        self._nodes.append(node)
        return Value(node.name)

    def call(self, op: str, *args: Any, **kwargs: Any) -> Value:
        """Append a new call of an ATen operator."""
        name = self._unused(op.partition(".")[0])
        return self.append(Node(name, op, operators.bind(op, args, kwargs)))

    def store(self, stem: str, tensor: Tensor, role: Role = "constant") -> Stored:
        name = self._unused(stem)
        self.tensors[name], self._roles[name] = tensor.contiguous(), role
        return Stored(name)

    def finish(self) -> Model:
        """The new model, less what its outputs no longer need. It shares the old one's tensors."""
        old, output = self.model.graph, self.current(self.model.graph.output)
        whole = replace(old, nodes=tuple(self._nodes), output=output)
        effects = [Value(node.name) for node in whole.nodes if operators.mutates(node)]
        graph = replace(whole, nodes=ancestors(whole, [*whole.outputs, *effects]))
        roles = {name: self._roles[name] for name in self._still_needed(graph)}
        aliases = {alias: name for alias, name in old.aliases.items() if name in roles}
        return Model(
            replace(graph, roles=roles, aliases=aliases),
            {name: self.tensors[name] for name in roles},
            self.model.card,
            {
                name: mask
                for name, mask in self.model.masks.items()
                if name in roles and mask.shape == self.tensors[name].shape
            },
        )

    def _still_needed(self, graph: Graph) -> list[str]:
        """The tensors in use, and those that no node ever read but whose layer is still there."""
        used = {ref.name for ref in graph.uses if isinstance(ref, Stored)}
        layers = {name.rpartition(".")[0] for name in used}
        return [
            name
            for name in self._roles
            if name in used
            or (
                name in self.model.graph.roles
                and not self.model.graph.uses[Stored(name)]
                and name.rpartition(".")[0] in layers
            )
        ]

    def _unused(self, stem: str) -> str:
        taken = self.model.graph.by_name.keys() | self._roles.keys()
        names = (f"{stem}{_ADDED}{number}" for number in self._numbers)
        return next(name for name in names if name not in taken)


def was_added(node: Node) -> bool:
    """Whether an edit made this call, which the source's forward then lacks."""
    return _ADDED in node.name


def ancestors(graph: Graph, values: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that it takes to compute these values, in running order."""
    needed = {value.name for value in values}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.sources)
    return tuple(node for node in graph.nodes if node.name in needed)


@torch.no_grad()
def evaluate_constant(model: Model, ref: Value | Stored) -> Tensor:
    """A tensor that depends on no input's values, as it is at the shapes of `Model.shapes`."""
    env = Interpreter({}, model.tensor, model.shapes.input_shapes, torch.device("cpu"))
    for node in ancestors(model.graph, [ref] if isinstance(ref, Value) else []):
        env.values[node.name] = env.call(node)
    return env[ref].detach()


def hides_nothing(model: Model, mask: Any) -> bool:
    """Whether an attention mask is absent or idle, as the one that some libraries always pass."""
    if not isinstance(mask, Value | Stored) or model.graph.is_activation(mask):
        return mask is None
    values = evaluate_constant(model, mask)
    return bool(values.all() if values.dtype == torch.bool else not values.any())
