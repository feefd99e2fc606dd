"""Running a graph, node by node. It is interpreted: no source text is ever made from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.graph import Device, Graph, Node, Size, Stored, Value, map_leaves
from secateur.model.inputs import Inputs
from secateur.model.kernels import kernel, saving_copies, writable
from secateur.model.limits import MAX_PIECES, check_limit
from secateur.spec.errors import InvalidModelError

Hook = Callable[["Interpreter", Node], Any]
"""Runs one node in place of `Interpreter.call`."""


@dataclass
class Interpreter:
    """One batch on its way through a graph: the values so far, and how to compute more."""

    values: dict[str, Any]
    stored: Callable[[str], Tensor]
    input_shapes: Mapping[str, Sequence[int]]
    device: torch.device
    mask: Tensor | None = None
    """(batch, sequence): True at the positions that are not padding."""

    @classmethod
    def start(
        cls,
        graph: Graph,
        inputs: Inputs,
        stored: Callable[[str], Tensor],
        mask: Tensor | None = None,
    ) -> "Interpreter":
        if graph.writes_in_place:  # perhaps into an input, which another model reads next
            inputs = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)
        values = dict(zip(graph.inputs, inputs, strict=True))
        shapes = {name: tensor.shape for name, tensor in values.items()}
        return cls(values, stored, shapes, inputs[0].device, mask)

    @property
    def batch(self) -> int:
        return next(iter(self.input_shapes.values()))[0]

    def __getitem__(self, argument: Any) -> Any:
        """What an argument, or a tree of them, stands for in this batch."""
        return map_leaves(self._resolve, argument)

    def call(self, node: Node) -> Any:
        """The result of the node's operator."""
        operator, positional, keywords = _signature(node.op)
        return operator(
            *[self[node.args[name]] for name in positional],
            **{name: self[node.args[name]] for name in keywords if node.args[name] is not None},
        )

    def run(
        self, graph: Graph, nodes: Iterable[Node], hooks: Mapping[str, Hook] | None = None
    ) -> None:
        """Call some of the graph's nodes, and keep only the values that are still needed."""
        hooks = hooks or {}
        guarded = graph.writes_in_place and not torch.compiler.is_exporting()
        with saving_copies() if guarded else nullcontext():
            for node in nodes:
                result = hooks.get(node.name, Interpreter.call)(self, node)
                self.values[node.name] = (
                    writable(result) if guarded and not node.in_place else result
                )
                for expired in graph.expiring[node.name]:
                    del self.values[expired]

    def _resolve(self, leaf: Any) -> Any:
        match leaf:
            case Value(name, item):
                return self.values[name] if item is None else self.values[name][item]
            case Stored(name):
                return self.stored(name)
            case Size():
                return leaf.at(self.input_shapes)
            case Device():
                return self.device
        return leaf


def run_with_hooks(
    graph: Graph,
    stored: Callable[[str], Tensor],
    *inputs: Tensor,
    hooks: Mapping[str, Hook] | None = None,
    mask: Tensor | None = None,
) -> Any:
    """The graph's output. A node that has a hook under its name is run by that."""
    env = Interpreter.start(graph, inputs, stored, mask)
    env.run(graph, graph.nodes, hooks)
    return env[graph.output]


@cache
def _signature(op: str) -> tuple[Callable[..., Any], list[str], list[str]]:
    arguments = operators.resolve(op)._schema.arguments
    return (
        kernel(op),
        [argument.name for argument in arguments if not argument.kwarg_only],
        [argument.name for argument in arguments if argument.kwarg_only],
    )


def infer_shapes(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    inputs: Inputs,
    call: Hook = Interpreter.call,
) -> Interpreter:
    """Every value of the graph as a meta tensor, which has a shape and costs no memory."""
    meta = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    env = Interpreter.start(graph, tuple(x.to("meta") for x in inputs), meta.__getitem__)
    for node in graph.nodes:
        try:
            _check_cheap(env, node)
            env.values[node.name] = call(env, node)
        except InvalidModelError:
            raise
        except Exception as error:  # kernels raise every kind of error
            raise InvalidModelError(
                f"the model does not run on inputs of shape {spell_shapes(inputs)}: "
                f"aten.{node.op} in {node.scope or 'its forward'} says "
                f"{str(error).partition(chr(10))[0]!r:.300}"
            ) from error
    return env


def spell_shapes(inputs: Inputs) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in inputs)


def _check_cheap(env: Interpreter, node: Node) -> None:
    """Refuse the two kinds of call that spend real memory even on meta tensors."""
    if node.kind == "size":
        return
    if not node.operands and node.args.get("device") is not Device.INPUT:
        raise InvalidModelError(f"node {node.name!r} has neither a tensor nor a device to work on")
    pieces = env[node.args.get("chunks") or node.args.get("sections") or 1]
    if node.kind.removesuffix("_copy") in ("unbind", "split"):
        operand, dim, step = env[[node.operand, node["dim"], node.args.get("split_size", 1)]]
        pieces = operand.size(dim) // max(step, 1) if isinstance(step, int) else 1
    check_limit(f"pieces from one aten.{node.op}", pieces, MAX_PIECES)
