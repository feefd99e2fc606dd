"""Puts together again what exporters spell out: biases, activations and norms.

Spelt out, a linear has no bias to repair a cut with, a group norm cannot lose single channels, and
all of them train more slowly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations
from math import isclose, pi, prod, sqrt
from typing import Any

from secateur.formats.onnx.builder import GraphBuilder
from secateur.model import operators
from secateur.model.graph import Graph, Node, Stored, Value

Pattern = Any
"""A name, which binds an argument; a number; or a tuple of an operator and its leading arguments.

An operator written `mean@m` also binds its node to `m`.
"""
Call = tuple[str, list[Any]]


@dataclass(frozen=True)
class PatternMatch:
    builder: GraphBuilder
    bound: dict[str, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return self.bound[name]

    def vector(self, name: str, length: int, trailing: int = 0) -> Stored | None:
        """The bound constant, flat, if it runs along the axis before the `trailing` ones."""
        ref = self[name]
        if not isinstance(ref, Stored) or self.builder.rank(ref) > self.builder.rank(self["x"]):
            return None
        shape = self.builder.shape(ref)
        if prod(shape) != length or shape[-1 - trailing :] != (length, *[1] * trailing):
            return None
        return ref if len(shape) == 1 else self.builder.call("reshape", ref, [length])


def fuse(graph: Graph, builder: GraphBuilder) -> Graph:
    """The graph with each pattern as one node, and without the nodes that nothing reads."""
    graph = _without_dead_nodes(graph)
    for pattern, rewrite in _PATTERNS:
        nodes = dict(graph.by_name)
        for node in graph.nodes:
            if node.kind != pattern[0].partition("@")[0]:
                continue
            for match in _matches(pattern, Value(node.name), PatternMatch(builder), nodes):
                if _is_closed(graph, match) and (call := rewrite(match)):
                    op, args = call
                    scope = match["layer"].scope if "layer" in match.bound else node.scope
                    nodes[node.name] = Node(node.name, op, operators.bind(op, args), scope)
                    break
        if nodes != graph.by_name:
            graph = _without_dead_nodes(replace(graph, nodes=tuple(nodes.values())))
    return graph


def _without_dead_nodes(graph: Graph) -> Graph:
    needed = {value.name for value in graph.outputs}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.sources)
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.name in needed))


def _matches(
    pattern: Pattern, given: Any, match: PatternMatch, nodes: dict[str, Node]
) -> Iterator[PatternMatch]:
    if isinstance(pattern, str):
        if match.bound.get(pattern, given) == given:
            yield replace(match, bound={**match.bound, pattern: given})
    elif not isinstance(pattern, tuple):
        if isinstance(given, int | float) and isclose(given, pattern, rel_tol=1e-4):
            yield match
    elif isinstance(given, Value) and (node := nodes.get(given.name)):
        kind, _, name = pattern[0].partition("@")
        if node.kind != kind or node.args.get("alpha", 1) != 1:
            return
        entered = PatternMatch(match.builder, {**match.bound, name: node}, (*match.nodes, node))
        args = list(node.args.values())[: len(pattern) - 1]
        for order in permutations(args) if kind in ("add", "mul") else [args]:
            found = [entered]
            for branch, argument in zip(pattern[1:], order, strict=False):
                found = [m for each in found for m in _matches(branch, argument, each, nodes)]
            yield from found


def _is_closed(graph: Graph, match: PatternMatch) -> bool:
    """Whether nothing outside the match reads its inner values."""
    inside = {node.name for node in match.nodes}
    return all(
        Value(node.name) not in graph.outputs
        and all(user.name in inside for user in graph.users[node.name])
        for node in match.nodes[1:]
    )


def _biased_linear(m: PatternMatch) -> Call | None:
    bias = m.vector("shift", m.builder.shape(m["weight"])[0])
    fits = bias and m["layer"]["bias"] is None
    return ("linear.default", [m["x"], m["weight"], bias]) if fits else None


def _over_last_axis(m: PatternMatch, *means: str) -> list[int] | None:
    *outer, last = m.builder.shape(m["x"])
    fit = all(m[name]["keepdim"] and m[name]["dim"] in ([-1], [len(outer)]) for name in means)
    return [last] if fit and isinstance(m["eps"], float) else None


def _layer_norm(m: PatternMatch) -> Call | None:
    shape = _over_last_axis(m, "first", "second")
    return ("layer_norm.default", [m["x"], shape, None, None, m["eps"]]) if shape else None


def _affine_layer_norm(m: PatternMatch) -> Call | None:
    norm = m["layer"]
    shape = norm["normalized_shape"]
    weight, bias = m.vector("scale", shape[0]), m.vector("shift", shape[0])
    if len(shape) != 1 or norm["weight"] or norm["bias"] or not (weight and bias):
        return None
    return "layer_norm.default", [m["x"], shape, weight, bias, norm["eps"]]


def _group_norm(m: PatternMatch) -> Call | None:
    g, norm = m.builder, m["layer"]
    shape, grouped = g.shape(m["x"]), g.shape(norm.operand)
    if g.shape(Value(m["back"].name)) != shape or len(grouped) != 3 or len(shape) < 3:
        return None
    weight, bias = (m.vector(name, shape[1], len(shape) - 2) for name in ("scale", "shift"))
    plain = all(
        isinstance(norm[name], Stored) and (g.tensors[norm[name].name] == unit).all()
        for name, unit in (("weight", 1), ("bias", 0))
    )
    if not (plain and weight and bias) or grouped[0] != shape[0] or shape[1] % grouped[1]:
        return None
    return "group_norm.default", [m["x"], grouped[1], weight, bias, norm["eps"]]


def _pixel_shuffle(m: PatternMatch) -> Call | None:
    shape, split = m.builder.shape(m["x"]), m.builder.shape(m["move"].operand)
    if len(shape) != 4 or m["move"]["dims"] != [0, 1, 4, 2, 5, 3]:
        return None
    batch, channels, factor, other, height, width = split
    merged = (batch, channels, height * factor, width * factor)
    fits = (batch, height, width, other) == (shape[0], *shape[2:], factor)
    fits &= m.builder.shape(Value(m["back"].name)) == merged
    return ("pixel_shuffle.default", [m["x"], factor]) if fits else None


def _gelu(approximate: str) -> Callable[[PatternMatch], Call]:
    return lambda m: ("gelu.default", [m["x"], approximate])


def _halves(gate: Pattern) -> list[Pattern]:
    """0.5 * x * (1 + gate), in each order of multiplying."""
    lifted = ("add", gate, 1)
    return [
        ("mul", ("mul", "x", lifted), 0.5),
        ("mul", ("mul", "x", 0.5), lifted),
        ("mul", ("mul", lifted, 0.5), "x"),
    ]


def _affine(pattern: Pattern) -> Pattern:
    return ("add", ("mul", pattern, "scale"), "shift")


_CENTRED = ("sub", "x", ("mean@first", "x"))
_CUBES = [("pow", "x", 3), ("mul", "x", ("mul", "x", "x"))]
_TANH_GATES = [("tanh", ("mul", ("add", "x", ("mul", c, 0.044715)), sqrt(2 / pi))) for c in _CUBES]

_PATTERNS: list[tuple[Pattern, Callable[[PatternMatch], Call | None]]] = [
    (("add", ("linear@layer", "x", "weight"), "shift"), _biased_linear),
    (("mul", "x", ("sigmoid", "x")), lambda m: ("silu.default", [m["x"]])),
    (("mul", "x", ("hardsigmoid", "x")), lambda m: ("hardswish.default", [m["x"]])),
    (("mul", "x", ("tanh", ("softplus", "x"))), lambda m: ("mish.default", [m["x"]])),
    *((each, _gelu("none")) for each in _halves(("erf", ("div", "x", sqrt(2))))),
    *((each, _gelu("tanh")) for gate in _TANH_GATES for each in _halves(gate)),
    (
        ("div", _CENTRED, ("sqrt", ("add", ("mean@second", ("pow", _CENTRED, 2)), "eps"))),
        _layer_norm,
    ),
    (_affine(("layer_norm@layer", "x")), _affine_layer_norm),
    (_affine(("reshape@back", ("instance_norm@layer", ("reshape", "x")))), _group_norm),
    (("reshape@back", ("permute@move", ("reshape", "x"))), _pixel_shuffle),
]
