"""Running a graph, node by node. It is interpreted: no source text is ever made from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.graph import INPUT, Batch, Device, Graph, Node, Stored, Value, map_leaves
from secateur.model.limits import MAX_PIECES, check_limit
from secateur.spec.errors import InvalidModelError


@dataclass
class Interpreter:
    """The state of one batch on its way through a graph."""

    values: dict[str, Any]
    stored: Callable[[str], Tensor]
    batch: int
    device: torch.device

    @classmethod
    def start(cls, inputs: Tensor, stored: Callable[[str], Tensor]) -> "Interpreter":
        return cls({INPUT: inputs}, stored, inputs.shape[0], inputs.device)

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

    def run(self, graph: Graph, nodes: Iterable[Node]) -> None:
        """Call a stretch of the graph's nodes, and keep only the values that are still needed."""
        for node in nodes:
            self.values[node.name] = self.call(node)
            for expired in graph.expiring[node.name]:
                del self.values[expired]

    def _resolve(self, leaf: Any) -> Any:
        match leaf:
            case Value(name, item):
                return self.values[name] if item is None else self.values[name][item]
            case Stored(name):
                return self.stored(name)
            case Batch(scale, offset):
                return scale * self.batch + offset
            case Device():
                return self.device
        return leaf


@cache
def _signature(op: str) -> tuple[Callable[..., Any], list[str], list[str]]:
    operator = operators.resolve(op)
    arguments = operator._schema.arguments
    return (
        operator,
        [argument.name for argument in arguments if not argument.kwarg_only],
        [argument.name for argument in arguments if argument.kwarg_only],
    )


def infer_shapes(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    input_size: Sequence[int],
    batch: int,
    call: Callable[[Interpreter, Node], Any] = Interpreter.call,
) -> Interpreter:
    """Every value of the graph as a meta tensor, which has a shape and costs no memory."""
    meta = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    env = Interpreter.start(torch.empty(batch, *input_size, device="meta"), meta.__getitem__)
    for node in graph.nodes:
        try:
            _check_cheap(env, node)
            env.values[node.name] = call(env, node)
        except InvalidModelError:
            raise
        except Exception as error:  # kernels raise every kind of error
            raise InvalidModelError(
                f"the model does not run on inputs of shape {(batch, *input_size)}: "
                f"aten.{node.op} in {node.scope or 'its forward'} says "
                f"{str(error).partition(chr(10))[0]!r:.300}"
            ) from error
    return env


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
