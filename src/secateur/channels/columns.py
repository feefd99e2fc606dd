"""Columns: all the weights of a layer that read one input channel.

After a flatten that is a whole block of a linear's inputs. For a depthwise convolution followed
by a pointwise one, it is the depthwise filter together with the pointwise column.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.channels.analysis import FIXED, Channels, Units, analyse
from secateur.channels.weighted_layers import WeightedLayer
from secateur.cost.macs import RECURRENT, recurrent_tensors
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, Stored, Value
from secateur.model.module import Model


@dataclass(frozen=True)
class LayerColumns:
    """The columns of one layer."""

    parts: list[tuple[WeightedLayer, Tensor]]
    """The layer, and any depthwise one before it, each with the column of each of its inputs."""

    def norms(self, weights: Interpreter) -> Tensor:
        """The squared L2 norm of each column."""
        norms = torch.zeros(int(self.parts[0][1].max()) + 1, dtype=torch.float64)
        for reader, column in self.parts:
            norms.index_add_(0, column, input_norms(reader, weights[reader.weight]))
        return norms


def weights_of(model: Model) -> Interpreter:
    """The values that do not depend on the input, such as standardised weights."""
    graph, tensors = model.graph, model.tensors()
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    env = Interpreter({}, tensors.__getitem__, model.shapes.input_shapes, device)
    for node in graph.nodes:
        if node.name not in graph.activations:
            env.values[node.name] = env.call(node)
    return env


def input_norms(reader: WeightedLayer, weight: Tensor) -> Tensor:
    """For each input, the squared norm of the weights that read it.

    In double precision, where the square of a tiny weight is not taken for zero.
    """
    norms = torch.linalg.vector_norm(reader.matrix(weight), dim=(1, 2), dtype=torch.float64)
    return norms.flatten().square().cpu()


def unread(channels: Channels) -> Units:
    """The units whose every column is zero."""
    weights, read = weights_of(channels.model), np.zeros(channels.count)
    for reader in mixing_readers(channels):
        read += channels.total(reader.inputs, input_norms(reader, weights[reader.weight]).numpy())
    for _, weight in recurrent_matrices(channels):
        read += channels.total(channels.stored[weight.name][1], column_squares(weights[weight]))
    read[FIXED] = 1
    return read == 0


def mixing_readers(channels: Channels) -> list[WeightedLayer]:
    """The readers, other than depthwise ones, that read something which can be cut."""
    return [r for r in channels.readers if not r.depthwise and channels.unit[r.inputs].any()]


def recurrent_matrices(channels: Channels) -> list[tuple[Node, Stored]]:
    """The weights by which recurrent layers read something that can be cut, a column for each."""
    return [
        (node, ref)
        for node in channels.model.graph.nodes
        if node.kind in RECURRENT and node.name in channels.work
        for ref in recurrent_tensors(node)
        if isinstance(ref, Stored)
        and any(channels.unit[c].any() for c in channels.stored[ref.name][1:])
    ]


def column_squares(matrix: Tensor) -> NDArray[np.float64]:
    return matrix.detach().double().square().sum(0).cpu().numpy()


def columns(channels: Channels) -> dict[str, LayerColumns]:
    """The columns of each convolution and linear, by its name."""
    graph = channels.model.graph
    by_node = {reader.node.name: reader for reader in channels.readers}
    found: dict[str, LayerColumns] = {}
    for reader in channels.readers:
        if reader.layer in found or graph.is_activation(reader.weight):
            continue
        trail = _trail(channels, reader)
        parts = [(reader, _blocks(channels, reader, trail))]
        before = by_node.get(trail[-1].name) if trail else None
        if before and _is_separable(graph, before, reader, trail):
            multiplier = len(before.outputs) // len(before.inputs)
            parts = [(reader, parts[0][1] // multiplier), (before, torch.arange(before.groups))]
        found[reader.layer] = LayerColumns(parts)
    return found


def column_norms(model: Model) -> dict[str, Tensor]:
    """For each convolution and linear, the squared norm of each column."""
    weights = weights_of(model)
    return {name: layer.norms(weights) for name, layer in columns(analyse(model)).items()}


def column_masks(model: Model, keep: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Masks for the weights, from a flag for each column of some layers.

    A layer whose weight is computed on the fly has nothing to mask, and is passed over.
    """
    layers = columns(analyse(model))
    masks: dict[str, Tensor] = {}
    for name, flags in keep.items():
        for reader, column in layers[name].parts:
            if isinstance(reader.weight, Stored):
                key = reader.weight.name
                mask = input_mask(reader, model.tensor(key), flags.cpu()[column])
                masks[key] = masks[key] & mask if key in masks else mask
    return masks


def input_mask(reader: WeightedLayer, weight: Tensor, keep: Tensor) -> Tensor:
    """A mask in the weight's shape, from a flag for each input."""
    spread = keep.view(reader.groups, 1, 1, -1).expand(reader.matrix(weight).shape)
    return reader.unmatrix(spread, weight.shape).contiguous()


def _trail(channels: Channels, reader: WeightedLayer) -> list[Node]:
    """The nodes before a reader, nearest first, back to another reader or a join."""
    graph, nodes = channels.model.graph, channels.model.graph.by_name
    trail: list[Node] = []
    sources = [reader.source.name] if isinstance(reader.source, Value) else []
    while len(sources) == 1 and (node := nodes.get(sources[0])):
        trail.append(node)
        if node.name in channels.work:
            break
        sources = [name for name in node.sources if name in graph.activations]
    return trail


def _blocks(channels: Channels, reader: WeightedLayer, trail: list[Node]) -> Tensor:
    """The column of each input: its own, or that of the channel that a flatten spread over it."""
    width = len(reader.inputs)
    shapes = channels.model.shapes
    for place, node in enumerate([] if reader.convolves else trail):
        before = shapes[node.operand] if node.kind in ("flatten", "reshape") else None
        if before is not None and before.ndim > 2 and before[0].numel() == width:
            axis = _channel_axis(trail[place + 1 :], before.ndim)
            index = torch.arange(before.shape[axis]).view(-1, *[1] * (before.ndim - 1 - axis))
            return index.expand(before.shape[1:]).flatten()
    return torch.arange(width)


def _channel_axis(trail: list[Node], rank: int) -> int:
    """Where the channels are at the start of a trail: second, unless they were moved."""
    axis = rank - 1 if trail and trail[-1].kind == "linear" else 1
    for node in reversed(trail):
        if node.kind == "permute" and len(node["dims"]) == rank:
            axis = [dim % rank for dim in node["dims"]].index(axis)
        elif node.kind == "transpose":
            first, second = node["dim0"] % rank, node["dim1"] % rank
            axis = {first: second, second: first}.get(axis, axis)
    return axis or 1


def _is_separable(
    graph: Graph, before: WeightedLayer, reader: WeightedLayer, trail: list[Node]
) -> bool:
    return (
        before.depthwise
        and reader.groups == 1
        and len(before.outputs) == len(reader.inputs)
        and all(len(graph.users[node.name]) == 1 for node in trail)
    )
