"""Frees the batch size of a graph that was exported with a fixed one.

There the batch is a number like any other in each reshape, so this guesses which numbers it is,
and then checks the guess against the fixed graph.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from secateur.model.comparison import difference, outputs
from secateur.model.execution import Interpreter, infer_shapes, run_with_hooks
from secateur.model.graph import Graph, Node, Value, batch_term
from secateur.model.inputs import Inputs, examples, placeholders, with_batch
from secateur.model.validation import check_activations
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import Card

# The argument that gives a new tensor's size. A class token is expanded to the batch, and
# a first state or a mask may be made for it; each is tried only if the simpler guess fails.
_EXPANSIONS = {"expand": "size", "repeat": "repeats"}
_FACTORIES = dict.fromkeys(["zeros", "ones", "full", "new_zeros", "new_ones", "new_full"], "size")


def free_batch(graph: Graph, tensors: Mapping[str, Tensor], card: Card, batch: int) -> Graph | None:
    """A graph that treats each input of any batch as `graph` does at `batch`, if one is found."""
    fixed = infer_shapes(graph, tensors, placeholders(card, batch))
    check_activations(graph, fixed)
    inputs = examples(card, batch + 2)
    expected = _in_batches_of(batch, partial(run_with_hooks, graph, tensors.__getitem__), inputs)
    for sized in ({}, _EXPANSIONS, _EXPANSIONS | _FACTORIES):
        guess = _Guess(fixed, sized)
        with suppress(InvalidModelError):  # a wrong guess gives shapes that do not fit
            shapes = infer_shapes(graph, tensors, placeholders(card, 2 * batch), guess.call)
            freed = replace(graph, nodes=tuple(guess.nodes))
            check_activations(freed, shapes)
            for count in (1, batch + 2):
                infer_shapes(freed, tensors, some := with_batch(inputs, count))
                actual = outputs(partial(run_with_hooks, freed, tensors.__getitem__), some)
                if difference([tensor[:count] for tensor in expected], actual):
                    break
            else:
                return freed
    return None


def _in_batches_of(batch: int, function: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    padded = with_batch(inputs, -(-len(inputs[0]) // batch) * batch)
    results = [
        outputs(function, chunk) for chunk in zip(*(x.split(batch) for x in padded), strict=True)
    ]
    return [torch.cat(torch.atleast_1d(parts)) for parts in zip(*results, strict=True)]


class _Guess:
    """Runs the graph on shapes at twice its batch, rewriting each size that must grow with it."""

    def __init__(self, fixed: Interpreter, sized: Mapping[str, str]) -> None:
        self.fixed = fixed
        self.sized = sized
        self.nodes: list[Node] = []
        self.outer = dict.fromkeys(fixed.input_shapes, 1)
        """Where the batch was merged into an axis behind others, the product of their sizes."""

    def call(self, env: Interpreter, node: Node) -> Any:
        operand = node.operand
        axis = self.batch_axis(env, operand)
        self.outer[node.name] = next(
            (
                self.outer[ref.name]
                for ref in node.operands
                if self.batch_axis(env, ref) is not None
            ),
            1,
        )
        if axis is not None and node.kind == "reshape":
            node = self.reshape(node, axis)
        elif axis is not None and node.kind == "expand":
            place = axis + len(node["size"]) - self.fixed[operand].ndim
            node = self.grown(node, "size", self.fixed.values[node.name].shape, place)
        elif axis is not None and node.kind == "unflatten":
            if node["dim"] % self.fixed[operand].ndim == axis and -1 not in node["sizes"]:
                node = self.grown(node, "sizes", node["sizes"], 0)
        elif node.kind in self.sized and (axis is None or node.kind in _FACTORIES):
            sizes = node[self.sized[node.kind]]
            if sizes[:1] == [self.fixed.batch]:
                node = self.grown(node, self.sized[node.kind], sizes, 0)
        self.nodes.append(node)
        return env.call(node)

    def batch_axis(self, env: Interpreter, argument: Any) -> int | None:
        if not isinstance(argument, Value):
            return None
        sizes = zip(self.fixed[argument].shape, env[argument].shape, strict=False)
        return next((axis for axis, (old, new) in enumerate(sizes) if old != new), None)

    def reshape(self, node: Node, axis: int) -> Node:
        """A reshape keeps the order of elements, so as many come before the batch as did."""
        before = prod(self.fixed[node.operand].shape[:axis]) * self.outer[node.operand.name]
        shape = self.fixed.values[node.name].shape
        starts = [prod(shape[:place]) for place in range(len(shape))]
        place = next((place for place, start in enumerate(starts) if start >= before), len(shape))
        last = place == len(shape) - 1 and shape[place] != self.fixed.batch  # that is, features
        if place and (place == len(shape) or starts[place] > before or last):
            place -= 1
        if not shape:
            return node
        self.outer[node.name] = before // max(starts[place], 1)
        return self.grown(node, "shape", shape, place)

    def grown(self, node: Node, argument: str, sizes: Sequence[Any], place: int) -> Node:
        grown = list(node[argument])
        grown[place] = batch_term(
            next(iter(self.fixed.input_shapes)), sizes[place] // self.fixed.batch
        )
        return node.with_args(**{argument: grown})
