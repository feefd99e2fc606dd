"""What a channel rule works with: the labels of its operands, and the facts that it can record."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from secateur.channels.labels import Axis, Labels
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.graph import Node, Size, Stored, Value
from secateur.model.module import Model

Axes = tuple[Axis, ...]
"""The labels of a whole tensor."""

Kept = Callable[[Axis], int]
"""How many indices of an axis a cut leaves."""

Rewrite = Callable[[Kept], Node]


class Tracer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.labels = Labels()
        self.values: dict[str, Axes | list[Axes]] = {}
        self.stored: dict[str, Axes] = {
            name: self.fresh(tensor.shape) for name, tensor in model.tensors().items()
        }
        self.readers: list[WeightedLayer] = []
        self.rewrites: dict[str, Rewrite] = {}
        """For each node that has sizes written into it, how to write them after a cut."""
        self.work: dict[str, Sequence[Axis]] = {}
        """For each node with MACs, the axes to whose lengths they are proportional."""
        self.balances: list[tuple[Axis, int]] = []
        """Axes made of so many blocks, which must stay equal but may lose different indices."""
        self.pooled: list[Axis] = []
        """Axes that a statistic runs over, so that removing even an unread channel shows."""

        for name in model.graph.inputs:
            shape = self.shape(Value(name))
            self.values[name] = self.pinned(shape, "they are tied to the model's input")

    def shape(self, ref: Value | Stored) -> tuple[int, ...]:
        return tuple(self.model.shapes[ref].shape)

    def result_shape(self, node: Node) -> tuple[int, ...]:
        """Of the first result, where there are several."""
        result = self.model.shapes[Value(node.name)]
        return tuple((result[0] if isinstance(result, list | tuple) else result).shape)

    def axes(self, ref: Value | Stored) -> Axes:
        if isinstance(ref, Stored):
            return self.stored[ref.name]
        labelled: Any = self.values[ref.name]
        return labelled if ref.item is None else labelled[ref.item]

    def fresh(self, shape: Iterable[int]) -> Axes:
        return tuple(self.labels.new(size) for size in shape)

    def pin(self, axes: Iterable[Axis], reason: str) -> None:
        for axis in axes:
            self.labels.pin(axis, reason)

    def pinned(self, shape: Iterable[int], reason: str) -> Axes:
        axes = self.fresh(shape)
        self.pin(axes, reason)
        return axes

    def broadcast(self, *operands: Axes) -> Axes:
        """Tie the axes that broadcasting lines up. An axis of length 1 is tied to nothing."""
        result = []
        for place in range(-max(map(len, operands)), 0):
            lined_up = [axes[place] for axes in operands if len(axes) >= -place]
            longest = max(lined_up, key=len)
            for axis in lined_up:
                if len(axis) > 1 and axis is not longest:
                    self.labels.tie(longest, axis)
            result.append(longest)
        return tuple(result)

    def tie_tensors(self, node: Node, axes: Sequence[Axis], *arguments: str) -> None:
        """Tie the named arguments, such as a bias or a norm's statistics, to `axes`."""
        for name in arguments:
            if node.args.get(name) is not None:
                self.broadcast(tuple(axes), self.axes(node[name]))

    def resize(self, node: Node, argument: str, axes: Sequence[Axis]) -> None:
        """The argument lists the lengths of `axes`."""

        def length(size: int | Size, axis: Axis, kept: Kept) -> int | Size:
            if isinstance(size, Size):
                return size.scaled(kept(axis), len(axis) or 1)
            return size if size == -1 else kept(axis)

        sizes = list(zip(node[argument], axes, strict=True))
        self.rewrites[node.name] = lambda kept: node.with_args(
            **{argument: [length(size, axis, kept) for size, axis in sizes]}
        )

    def place(self, node: Node) -> str:
        return self.model.layer_of(node)

    def blame(self, node: Node, what: str) -> str:
        """A reason for pinning, such as `aten.roll in stages.1 shifts them`."""
        return f"aten.{node.kind} in {self.place(node)} {what}"


Rule = Callable[[Tracer, Node], Axes | list[Axes]]
"""Records what an operator ties together, and gives the labels of its result or results."""
