"""The declarative graph: ATen calls in running order, with no code and no tensors."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal, TypeGuard

INPUT = "input"
"""The name under which nodes refer to the model's input."""

Role = Literal["parameter", "buffer", "constant"]
"""A constant is a tensor that `state_dict` leaves out."""


@dataclass(frozen=True)
class Value:
    """The result of an earlier node, or one item of it where the node gives several."""

    name: str
    item: int | None = None


@dataclass(frozen=True)
class Stored:
    """One of the model's own tensors, by its `state_dict` key."""

    name: str


@dataclass(frozen=True)
class Batch:
    """A size that follows the input's batch: `scale * batch + offset`."""

    scale: int = 1
    offset: int = 0


class Device(Enum):
    """Stands for the input's device, so that a graph runs wherever it is moved."""

    INPUT = "input"


@dataclass(frozen=True)
class Node:
    """One call of an ATen operator.

    An argument is None, a bool, number or string, a torch dtype, layout or memory format,
    a `Value`, `Stored`, `Batch` or `Device`, or a list of these.
    """

    name: str
    op: str
    """Operator and overload, such as `conv2d.default` or `add.Tensor`."""
    args: Mapping[str, Any]
    """Every argument under its name in the operator's schema, in the schema's order."""
    scope: str = ""
    """The path of the module whose `forward` made the call."""

    def __getitem__(self, argument: str) -> Any:
        return self.args[argument]

    @property
    def kind(self) -> str:
        """The operator without its overload."""
        return self.op.partition(".")[0]

    @property
    def operand(self) -> Any:
        """The first argument, whatever the schema calls it."""
        return next(iter(self.args.values()))

    @cached_property
    def operands(self) -> list[Value | Stored]:
        """The tensors among the arguments."""
        return [leaf for leaf in leaves(self.args) if isinstance(leaf, Value | Stored)]

    @cached_property
    def sources(self) -> list[str]:
        """The nodes whose results this one reads."""
        return list(dict.fromkeys(ref.name for ref in self.operands if isinstance(ref, Value)))

    def with_args(self, /, **changes: Any) -> "Node":
        return replace(self, args={**self.args, **changes})


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    output: Any
    """A `Value`, or tuples, lists and string-keyed dicts of them. None may stand for a value."""
    roles: Mapping[str, Role]
    """The model's tensors, in `state_dict` order."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Further `state_dict` keys of shared tensors, each with the key that `roles` uses."""

    @cached_property
    def outputs(self) -> list[Value]:
        return [leaf for leaf in leaves(self.output) if isinstance(leaf, Value)]

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def uses(self) -> Counter[Value | Stored]:
        """How often each tensor is an argument."""
        return Counter(ref for node in self.nodes for ref in node.operands)

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """For the input and each node, the nodes that read it."""
        users: dict[str, list[Node]] = {INPUT: []}
        for node in self.nodes:
            users[node.name] = []
            for source in node.sources:
                users[source].append(node)
        return users

    @cached_property
    def activations(self) -> frozenset[str]:
        """The values that depend on the input, as opposed to weights computed on the fly."""
        found = {INPUT}
        for node in self.nodes:
            if not found.isdisjoint(node.sources):
                found.add(node.name)
        return frozenset(found)

    def is_private(self, argument: object) -> TypeGuard[Stored]:
        """Whether it is a stored tensor with one use, so that changing it changes nothing else."""
        return isinstance(argument, Stored) and self.uses[argument] == 1

    def is_activation(self, argument: Any) -> bool:
        return isinstance(argument, Value) and argument.name in self.activations

    @cached_property
    def expiring(self) -> dict[str, list[str]]:
        """For each node, the values that nothing needs once it has run."""
        expiring: dict[str, list[str]] = {node.name: [] for node in self.nodes}
        returned = {value.name for value in self.outputs}
        for name, users in self.users.items():
            if name not in returned and (users or name != INPUT):
                expiring[users[-1].name if users else name].append(name)
        return expiring


def leaves(tree: Any) -> Iterator[Any]:
    """Whatever nested lists, tuples and dicts hold, in order."""
    if isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting in plain lists, tuples and dicts, with `function` applied to each leaf."""
    if isinstance(tree, list):
        return [map_leaves(function, branch) for branch in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, branch) for branch in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)


def main_output(output: Any) -> Any:
    """The leaf that is scored: a dict's `logits` or `out`, or else the first one."""
    if isinstance(output, Mapping):
        for key in ("logits", "out"):
            if output.get(key) is not None:
                return main_output(output[key])
    return next(leaf for leaf in leaves(output) if leaf is not None)
