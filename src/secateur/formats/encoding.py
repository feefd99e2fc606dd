"""A graph as JSON and back. docs/formats.md describes the result."""

import math
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field

from secateur.model import operators
from secateur.model.graph import (
    SIZE_ARITHMETIC,
    Device,
    Graph,
    Node,
    Role,
    Size,
    Stored,
    Value,
    batch_term,
)
from secateur.model.limits import MAX_NESTING, MAX_NODES, MAX_SIZE_TERMS, check_limit
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import INPUT

_TORCH_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


class Strict(BaseModel):
    """A part of a stored file. What this version does not know, it refuses."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class EncodedNode(Strict):
    name: str
    op: str = Field(max_length=128)
    args: dict[str, Any]
    scope: str = ""


class EncodedGraph(Strict):
    nodes: list[EncodedNode] = Field(max_length=MAX_NODES)
    output: Any
    roles: dict[str, Role]
    aliases: dict[str, str] = {}
    inputs: tuple[str, ...] = (INPUT,)
    """Version 1 has no such field, and one input."""


def encode_graph(graph: Graph) -> EncodedGraph:
    nodes = [
        EncodedNode(
            name=node.name,
            op=node.op,
            args={name: _encode(value) for name, value in node.args.items()},
            scope=node.scope,
        )
        for node in graph.nodes
    ]
    output = _encode(graph.output)
    return EncodedGraph(
        nodes=nodes,
        output=output,
        roles=dict(graph.roles),
        aliases=dict(graph.aliases),
        inputs=graph.inputs,
    )


def decode_graph(encoded: EncodedGraph) -> Graph:
    nodes = []
    for node in encoded.nodes:
        args = {name: _decode(value) for name, value in node.args.items()}
        # Binding fills in the arguments that a later torch may have added.
        nodes.append(Node(node.name, node.op, operators.bind(node.op, kwargs=args), node.scope))
    return Graph(
        tuple(nodes), _decode(encoded.output), encoded.roles, encoded.aliases, encoded.inputs
    )


def _encode(value: Any) -> Any:
    match value:
        case list():
            return [_encode(item) for item in value]
        case tuple():
            return {"tuple": [_encode(item) for item in value]}
        case dict():
            return {"dict": {key: _encode(item) for key, item in value.items()}}
        case Value(name, item):
            return {"value": name if item is None else [name, item]}
        case Stored(name):
            return {"tensor": name}
        case Size(op, args):
            return {"size": [op, *map(_encode, args)]}
        case Device():
            return {"device": value.value}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value).removeprefix("torch.")}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
    return value


def _decode(value: Any, depth: int = 0) -> Any:
    check_limit("levels of nesting", depth, MAX_NESTING)
    if isinstance(value, list):
        return [_decode(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("tuple", list(items))]:
            return tuple(_decode(items, depth))
        case [("dict", dict(items))]:
            return {key: _decode(item, depth + 1) for key, item in items.items()}
        case [("value", str(name))]:
            return Value(name)
        case [("value", [str(name), int(item)])] if item >= 0:
            return Value(name, item)
        case [("tensor", str(name))]:
            return Stored(name)
        case [("batch", [int(scale), int(offset)])]:  # how version 1 spells every size
            return batch_term(INPUT, scale, offset)
        case [("size", ["dim", str(name), int(axis)])]:
            return Size("dim", (name, axis))
        case [("size", [str(op), left, right])] if op in SIZE_ARITHMETIC:
            size = Size(op, tuple(_decode([left, right], depth)))
            check_limit("terms in a size", size.terms, MAX_SIZE_TERMS)
            if all(isinstance(arg, int | Size) for arg in size.args):
                return size
        case [("device", "input")]:
            return Device.INPUT
        case [("torch", str(name))] if name in _TORCH_CONSTANTS:
            return _TORCH_CONSTANTS[name]
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
    raise InvalidModelError(f"its graph holds the unknown argument {value!r:.80}")
