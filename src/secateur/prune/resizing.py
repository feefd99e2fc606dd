"""Making a graph follow when its feature maps shrink, or its sequence of tokens does.

Most operators follow by themselves. The rules here are for those that have a size written into
them, or that meet a tensor of the old size, such as a position embedding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from secateur.model.editing import GraphEditor, evaluate_constant, hides_nothing
from secateur.model.graph import Node, Size, Stored, Value, leaves, map_leaves
from secateur.model.module import Model

Shape = Sequence[int]


class InapplicableError(Exception):
    """A kind of cut that this model does not allow. The message says why."""


@dataclass(frozen=True)
class TokenGrid:
    """A feature map that was flattened into tokens: its height and width, before and now."""

    old: tuple[int, ...]
    new: tuple[int, ...]


class Resizer(GraphEditor):
    """Copies a graph in which some values have been redirected to smaller ones."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._sizes: dict[int, int] = {}  # what each length of a shrunken axis has become
        self._grids: list[TokenGrid] = []

    def redirect(self, old: Value, new: Value) -> None:
        super().redirect(old, new)
        self._note(self.model.shapes[old], self.shapes[new])

    def follow(self, node: Node, /, **changes: Any) -> None:
        """Append a node of the old graph, with its sizes up to date and any further changes."""
        new = self.rewired(node)
        try:
            if any(map(self.changed_axes, node.operands)) and node.kind in _RULES:
                new = _RULES[node.kind](self, node, new)
            self.append(new.with_args(**changes))
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._fixed(node) from error
        self._note(self.model.shapes.values[node.name], self.shapes.values[node.name])

    def both_shapes(self, ref: Value | Stored) -> tuple[Shape, Shape]:
        """Of a tensor of the old graph: what it was, and what it is now."""
        return self.model.shapes[ref].shape, self.shapes[self.current(ref)].shape

    def changed_axes(self, ref: Value | Stored) -> list[int]:
        pairs = zip(*self.both_shapes(ref), strict=True)
        return [axis for axis, (old, new) in enumerate(pairs) if old != new]

    def grid_of(self, old: int, new: int) -> TokenGrid | None:
        """The map behind a sequence that has shrunk so, after any class or register tokens."""
        fits = (g for g in self._grids if old - prod(g.old) == new - prod(g.new) >= 0)
        return next(fits, None)

    def _note(self, old: Any, new: Any) -> None:
        for before, after in zip(leaves(old), leaves(new), strict=False):
            pairs = zip(before.shape, after.shape, strict=False)
            self._sizes |= {was: now for was, now in pairs if was != now}

    def _fixed(self, node: Node) -> InapplicableError:
        return InapplicableError(
            f"the {node.kind} in {node.scope or 'the forward'} works at one size only"
        )

    def _reshape(self, node: Node, new: Node) -> Node:
        (before, now), result = self.both_shapes(node.operand), self._old_result(node)
        written = node.args.get("shape")
        if node.kind == "unflatten":
            dim = node["dim"] % len(before)
            written = [*[0] * dim, *node["sizes"], *[0] * (len(before) - dim - 1)]
        sizes = list(result)
        for inputs, outputs in _matching_runs(before, result):
            if before[inputs] != now[inputs]:
                free = [size == -1 for size in written[outputs]] if written else []
                sizes[outputs] = self._factors(result[outputs], prod(now[inputs]), free)
                sides = [p for p in zip(before[inputs], now[inputs], strict=True) if p[0] != p[1]]
                if len(sides) == 2:
                    self._grids.append(TokenGrid(*zip(*sides, strict=True)))
        if written is None:
            return new
        updated = list(map(_rescaled, written, result, sizes))
        if node.kind == "unflatten":
            return new.with_args(sizes=updated[dim : dim + len(node["sizes"])])
        return new.with_args(shape=updated)

    def _factors(self, old: Shape, total: int, free: Sequence[bool]) -> Shape:
        """Lengths in place of `old` that hold `total` values."""
        for sizes in product(*([size, self._sizes.get(size, size)] for size in old)):
            if prod(sizes) == total:
                return sizes
        # Otherwise the count of windows or of anchors has changed, and not their size.
        axis = free.index(True) if any(free) else next(i for i, n in enumerate(old) if n > 1)
        return [total * n // prod(old) if i == axis else n for i, n in enumerate(old)]

    def _with_size(self, node: Node, new: Node) -> Node:
        """`expand`, and the operators that make a tensor of a written size."""
        result, own = self._old_result(node), self.both_shapes(node.operand)
        sizes = [self._sizes.get(size, size) for size in result]
        if node.kind == "expand":
            for axis in range(-len(own[0]), 0):
                sizes[axis] = own[1][axis] if own[0][axis] > 1 else sizes[axis]
        sizes[0] = result[0]  # the batch
        return new.with_args(size=list(map(_rescaled, node["size"], result, sizes)))

    def _upsample(self, node: Node, new: Node) -> Node:
        if not node["output_size"] or Value(node.name) in self.model.graph.outputs:
            return new
        before, now = self.both_shapes(node.operand)
        sides = zip(self._old_result(node)[2:], before[2:], now[2:], strict=True)
        sizes = [self._sizes.get(size, size * shrunk // was) for size, was, shrunk in sides]
        return new.with_args(output_size=sizes)

    def _pool(self, node: Node, new: Node) -> Node:
        """A window that covered the whole map still does, and one of a single pixel stays so."""
        before, now = (list(shape[-2:]) for shape in self.both_shapes(node.operand))
        name = "output_size" if "adaptive" in node.kind else "kernel_size"
        if node[name] * (2 // len(node[name])) == before:
            return new.with_args(**{name: now})
        return new

    def _attention(self, node: Node, new: Node) -> Node:
        return (
            new.with_args(attn_mask=None) if hides_nothing(self.model, node["attn_mask"]) else new
        )

    def _elementwise(self, node: Node, new: Node) -> Node:
        """Interpolate the position embeddings, or coordinates, that meet a shrunken tensor."""
        shrunken = next(ref for ref in node.operands if self.changed_axes(ref))
        before, now = self.both_shapes(shrunken)
        axes = [axis - len(before) for axis in self.changed_axes(shrunken)]
        if node.kind == "cat" and node["dim"] % len(before) - len(before) in axes:
            return new

        def fitted(ref: Any) -> Any:
            if not isinstance(ref, Value | Stored) or self.model.graph.is_activation(ref):
                return ref
            shape = self.model.shapes[ref].shape
            sizes = {a: now[a] for a in axes if -a <= len(shape) and shape[a] == before[a]}
            return self._interpolated(node, ref, sizes) if sizes else ref

        return node.with_args(**self.current(map_leaves(fitted, dict(node.args))))

    def _interpolated(self, node: Node, ref: Value | Stored, sizes: dict[int, int]) -> Stored:
        table = evaluate_constant(self.model, ref)
        if table.ndim > 2 and (table == table[:1]).all():
            table = table[:1]  # it was expanded to the batch
        (axis, length), *others = sizes.items()
        grid = self.grid_of(table.shape[axis], length)
        if table.min() == table.max():
            for axis, length in sizes.items():
                table = table.narrow(axis, 0, length)
        elif len(others) == 1 and not grid:
            table = _bicubic(table, list(sizes), list(sizes.values()))
        elif grid and not others:
            prefix, patches = table.split([length - prod(grid.new), prod(grid.old)], axis)
            patches = _bicubic(patches.unflatten(axis, grid.old), [axis - 1, axis], grid.new)
            table = torch.cat([prefix, patches.flatten(axis - 1, axis)], axis)
        else:
            raise self._fixed(node)
        if self.model.graph.is_private(ref):
            self.tensors[ref.name] = table.contiguous()
            return ref
        return self.store("positions", table)

    def _linear(self, node: Node, new: Node) -> Node:
        """A linear on a flattened map takes over the interpolation back to the old map."""
        graph, source, weight = self.model.graph, node.operand, node["weight"]
        if len(self.both_shapes(source)[0]) - 1 not in self.changed_axes(source):
            return new
        while len(self.both_shapes(source)[0]) == 2:
            source = graph.by_name[source.name].operands[0]
        before, now = self.both_shapes(source)
        if not graph.is_private(weight) or prod(before[1:]) != self.tensors[weight.name].shape[1]:
            raise self._fixed(node)
        table = self.tensors[weight.name].unflatten(1, before[1:])
        for axis in self.changed_axes(source):
            spread = functional.interpolate(torch.eye(now[axis])[None], before[axis], mode="linear")
            table = (table.movedim(axis, -1) @ spread[0].T).movedim(-1, axis)
        self.tensors[weight.name] = table.flatten(1).contiguous()
        return new

    def _old_result(self, node: Node) -> Shape:
        return self.model.shapes[Value(node.name)].shape


_RULES: dict[str, Callable[[Resizer, Node, Node], Node]] = {
    **dict.fromkeys(["reshape", "flatten", "unflatten"], Resizer._reshape),
    **dict.fromkeys(["expand", "new_zeros", "new_ones", "new_full"], Resizer._with_size),
    **{f"upsample_{m}2d": Resizer._upsample for m in ("nearest", "bilinear", "bicubic")},
    **dict.fromkeys(["avg_pool2d", "max_pool2d", "adaptive_avg_pool2d"], Resizer._pool),
    **dict.fromkeys(["add", "sub", "mul", "cat"], Resizer._elementwise),
    "scaled_dot_product_attention": Resizer._attention,
    "linear": Resizer._linear,
}


def _matching_runs(one: Shape, other: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of two shapes' axes that hold the same values."""
    i = j = 0
    while i < len(one) and j < len(other):
        end, other_end = i + 1, j + 1
        while (size := prod(one[i:end])) != (other_size := prod(other[j:other_end])):
            end, other_end = end + (size < other_size), other_end + (size > other_size)
        yield slice(i, end), slice(j, other_end)
        i, j = end, other_end


def _rescaled(written: int | Size, old: int, new: int) -> int | Size:
    if isinstance(written, Size):
        return written.scaled(new, old)
    return written if written == -1 else new


def _bicubic(table: Tensor, axes: list[int], size: Shape) -> Tensor:
    maps = table.movedim(axes, [-2, -1])
    resized = functional.interpolate(maps.reshape(1, -1, *maps.shape[-2:]), size, mode="bicubic")
    return resized.reshape(*maps.shape[:-2], *size).movedim([-2, -1], axes)
