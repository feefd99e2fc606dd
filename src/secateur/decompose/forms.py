"""The shapes and costs of a layer's factors, and the graph edit that puts them in its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from secateur.channels.weighted_layers import WeightedLayer
from secateur.cost.work import Work
from secateur.model.graph import Node, Role, Stored, Value
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.decomposition import Method


class Factor(NamedTuple):
    """One of the layers that replace a layer. Its widths may be arrays, to price many ranks."""

    suffix: str
    inputs: Any
    outputs: Any
    axes: tuple[int, ...] = ()
    """The spatial axes whose kernel, stride, padding and dilation it takes over."""
    depthwise: bool = False


@dataclass(frozen=True, eq=False)
class FactorableLayer:
    """A convolution or a linear layer, with the factorisation method that applies to it."""

    reader: WeightedLayer
    method: Method
    shape: tuple[int, ...]
    """The weight's shape: (outputs, inputs, *kernel)."""
    sizes: tuple[tuple[int, int], ...]
    """The (input, output) size of each spatial axis."""
    rows: float
    """Applications per input, not counting spatial positions: for a linear, its tokens."""

    @classmethod
    def of(cls, model: Model, reader: WeightedLayer, method: Method) -> "FactorableLayer":
        shape = tuple(model.shapes[reader.weight].shape)
        before, after = (model.shapes[v].shape for v in (reader.source, Value(reader.node.name)))
        sizes = tuple(zip(before[2:], after[2:], strict=True)) if reader.convolves else ()
        rows = after.numel() / shape[0] / prod(size for _, size in sizes) / SHAPE_BATCH
        return cls(reader, method if prod(shape[2:]) > 1 else "svd", shape, sizes, rows)

    @property
    def name(self) -> str:
        return self.reader.layer

    @property
    def most(self) -> tuple[int, ...]:
        """The ranks at which the factors are exact."""
        outputs, inputs, *kernel = self.shape
        taps = prod(kernel)
        if self.method == "tucker":
            return inputs, outputs
        if self.method == "svd":
            return (min(outputs, inputs * taps),)
        return (min(outputs * inputs, outputs * taps, inputs * taps),)

    def factors(self, ranks: Sequence[Any] | None) -> list[Factor]:
        """The factors in execution order, or the layer itself if `ranks` is None."""
        (outputs, inputs), axes = self.shape[:2], tuple(range(len(self.sizes)))
        if ranks is None:
            return [Factor("", inputs, outputs, axes)]
        first, last = Factor("in", inputs, ranks[0]), Factor("", ranks[-1], outputs)
        if self.method == "svd":
            return [first._replace(axes=axes), last]
        if self.method == "tucker":
            return [first, Factor("core", ranks[0], ranks[1], axes), last]
        return [first, *(Factor(f"axis{a}", 1, ranks[0], (a,), True) for a in axes), last]

    def weight_shape(self, factor: Factor) -> tuple[Any, ...]:
        kernel = [size if axis in factor.axes else 1 for axis, size in enumerate(self.shape[2:])]
        return factor.outputs, factor.inputs, *kernel

    def work(self, ranks: Sequence[Any] | None) -> list[Work]:
        """The factors' work, as `cost.work.itemise` would count it, without building them."""
        items: list[Work] = []
        done: set[int] = set()
        for factor in self.factors(ranks):
            done.update(factor.axes)
            places = self.rows * prod(size[axis in done] for axis, size in enumerate(self.sizes))
            weights = prod(shape := self.weight_shape(factor))
            kind = (
                "depthwise" if factor.depthwise else "kernel" if prod(shape[2:]) > 1 else "matrix"
            )
            amounts = {"weights": weights, "features": places * factor.outputs, "calls": 1}
            items += [
                Work("", *item, None) for item in (amounts | {kind: weights * places}).items()
            ]
        return items


def substitute(
    model: Model, factored: Mapping[FactorableLayer, tuple[Sequence[int], Sequence[Tensor]]]
) -> Model:
    """A new model with each layer's factors in its place, given their ranks and their weights.

    The last factor takes the layer's name and bias, so the rest of the graph stays as it is.
    """
    graph, tensors = model.graph, {name: t.clone() for name, t in model.tensors().items()}
    taken = {*graph.by_name, *(name for name, _ in model.named_modules())}
    calls: dict[str, list[Node]] = {}
    keys: dict[str, list[str]] = {}
    for layer, (ranks, weights) in factored.items():
        nodes = calls[layer.reader.node.name] = _factor_nodes(layer, layer.factors(ranks), taken)
        keys[layer.reader.weight.name] = names = [node["weight"].name for node in nodes]
        tensors |= zip(names, weights, strict=True)
    roles: dict[str, Role] = {
        key: role for name, role in graph.roles.items() for key in keys.get(name, [name])
    }
    nodes = [call for node in graph.nodes for call in calls.get(node.name, [node])]
    masks = {name: mask.clone() for name, mask in model.masks.items() if name not in keys}
    graph = replace(graph, nodes=tuple(nodes), roles=roles)
    return Model(graph, tensors, model.card, masks, None if factored else model.origin)


def _factor_nodes(layer: FactorableLayer, factors: Sequence[Factor], taken: set[str]) -> list[Node]:
    node, source, calls = layer.reader.node, layer.reader.source, []
    home = layer.reader.weight.name.removesuffix(".weight")
    for factor in factors:
        call = node.with_args(input=source, **_geometry(layer, factor))
        if suffix := factor.suffix:
            while {f"{node.name}_{suffix}", f"{home}_{suffix}"} & taken:  # decomposed once before
                suffix += "_"
            call = call.with_args(weight=Stored(f"{home}_{suffix}.weight"), bias=None)
            call = replace(call, name=f"{node.name}_{suffix}", scope=f"{home}_{suffix}")
        calls.append(call)
        source = Value(call.name)
    return calls


def _geometry(layer: FactorableLayer, factor: Factor) -> dict[str, Any]:
    if not layer.reader.convolves:
        return {}
    arguments: dict[str, Any] = {"groups": factor.outputs if factor.depthwise else 1}
    for name, neutral in (("stride", 1), ("padding", 0), ("dilation", 1)):
        if isinstance(given := layer.reader.node[name], list):  # "same" suits any kernel
            arguments[name] = [
                given[axis % len(given)] if axis in factor.axes else neutral
                for axis in range(len(layer.sizes))
            ]
    return arguments
