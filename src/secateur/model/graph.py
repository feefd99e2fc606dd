"""The declarative graph: ATen calls in running order, with no code and no tensors."""

import copyreg
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from math import gcd
from pkgutil import resolve_name
from typing import Any, Literal, TypeGuard

import torch

from secateur.spec.models import INPUT

SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "sym_min": torch.sym_min,
    "sym_max": torch.sym_max,
}

# A node may hold a memory format, which torch's own `save` cannot pickle.
copyreg.pickle(torch.memory_format, lambda form: (resolve_name, (str(form),)))

Role = Literal["parameter", "buffer", "constant"]
"""A constant is a tensor that `state_dict` leaves out."""


@dataclass(frozen=True)
class Value:
    """An input or an earlier node's result, or one item of it where the node gives several."""

    name: str
    item: int | None = None


@dataclass(frozen=True)
class Stored:
    """One of the model's own tensors, by its `state_dict` key."""

    name: str


@dataclass(frozen=True)
class Size:
    """A size that follows the inputs' shapes, as an expression.

    `Size("dim", ("input_ids", 1))` is the length of an input's axis. Any other `op` is a key of
    `SIZE_ARITHMETIC`, applied to two numbers or sizes.
    """

    op: str
    args: tuple[Any, Any]

    def at(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Its value for inputs of these shapes."""
        if self.op == "dim":
            return shapes[self.args[0]][self.args[1]]
        left, right = (arg.at(shapes) if isinstance(arg, Size) else arg for arg in self.args)
        return SIZE_ARITHMETIC[self.op](left, right)

    def scaled(self, times: int, over: int = 1) -> "Size":
        """This size times a fraction that keeps it whole."""
        common = gcd(times, over)
        size = self if times == common else Size("mul", (self, times // common))
        return size if over == common else Size("floordiv", (size, over // common))

    @cached_property
    def terms(self) -> int:
        return 1 + sum(arg.terms for arg in self.args if isinstance(arg, Size))


def batch_term(name: str, scale: int = 1, offset: int = 0) -> Size:
    """`scale * batch + offset`, with the batch read from the named input."""
    size = Size("dim", (name, 0)).scaled(scale)
    return Size("add", (size, offset)) if offset else size


class Device(Enum):
    """Stands for the input's device, so that a graph runs wherever it is moved."""

    INPUT = "input"


@dataclass(frozen=True)
class Node:
    """One call of an ATen operator.

    An argument is None, a bool, number or string, a torch dtype, layout or memory format,
    a `Value`, `Stored`, `Size` or `Device`, or a list of these.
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
    def in_place(self) -> bool:
        """By ATen's names: `add_` and `__iand__`, but not `__and__`."""
        return self.kind.startswith("__i") or (self.kind[-1:] == "_" != self.kind[-2:-1])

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
    inputs: tuple[str, ...] = (INPUT,)
    """The names under which nodes refer to the model's inputs."""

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
        """For each input and node, the nodes that read it."""
        users: dict[str, list[Node]] = {name: [] for name in self.inputs}
        for node in self.nodes:
            users[node.name] = []
            for source in node.sources:
                users[source].append(node)
        return users

    @cached_property
    def activations(self) -> frozenset[str]:
        """The values that depend on an input, as opposed to weights computed on the fly."""
        found = set(self.inputs)
        for node in self.nodes:
            if not found.isdisjoint(node.sources):
                found.add(node.name)
                # From here on the tensor that it wrote into is one too, as in `zeros[:, 0] = x`.
                target = node.operand if node.in_place else None
                while isinstance(target, Value) and target.name not in found:
                    found.add(target.name)
                    target = self.by_name[target.name].operand
        return frozenset(found)

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether any activation is changed after it was made, through a view of it."""
        return any(node.in_place and node.name in self.activations for node in self.nodes)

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
            if name not in returned and (users or name not in self.inputs):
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
