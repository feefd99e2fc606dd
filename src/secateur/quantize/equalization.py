"""Evening out the channels of an activation, which all have to share one uint8 grid.

A channel is divided by a scale, and the weights that read it are multiplied by it. The scales are
SmoothQuant's (Xiao et al., 2023), with the exponent chosen for each activation by the rounding
noise that it would leave. Where only ReLUs, pools and sums lie between layers, the division goes
into the layers that write the channels, as in cross-layer equalisation (Nagel et al., 2019); here
that takes in whole residual streams. Before any other linear it becomes a node.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from secateur.model.editing import GraphEditor
from secateur.model.graph import Node, Value
from secateur.model.module import Model
from secateur.quantize.folding import WeightedCall
from secateur.quantize.statistics import Extremes, Moments

_EXPONENTS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_LEFT_BY_GPTQ = 0.3  # of the noise that plain rounding of the weights would make
_HOMOGENEOUS = (
    *("relu", "leaky_relu", "dropout", "feature_dropout", "contiguous", "clone"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
    *("upsample_nearest2d", "upsample_bilinear2d"),
)


@dataclass
class ScaledActivations:
    """Activations whose channels can be scaled together."""

    values: dict[Value, int] = field(default_factory=dict)
    """Those that are rounded, each with its channel axis."""
    readers: list[WeightedCall] = field(default_factory=list)
    writers: list[WeightedCall] = field(default_factory=list)
    """None where a node has to do the dividing."""


def find_streams(
    model: Model, layers: Sequence[WeightedCall], rounded: Collection[Value]
) -> list[ScaledActivations]:
    graph, shapes = model.graph, model.shapes
    own = [layer for layer in layers if layer.bias]
    on_axis_1 = {x.node: x for x in own if x.convolves or shapes[Value(x.node)].ndim == 2}
    sets = DisjointSet([*graph.inputs, *graph.by_name])
    pinned = {*graph.inputs, *(value.name for value in graph.outputs)}
    for node in graph.nodes:
        if _commutes(model, node):
            for source in node.sources:
                sets.merge(node.name, source)
        elif node.name not in on_axis_1:
            pinned.update([node.name, *node.sources])
    pinned = {sets[name] for name in pinned}
    streams: dict[object, ScaledActivations] = defaultdict(ScaledActivations)
    for layer in own:
        source = graph.by_name[layer.node].operand
        if sets[source.name] not in pinned:
            streams[sets[source.name]].readers.append(layer)
        elif not layer.convolves:
            streams[source].readers.append(layer)
            streams[source].values[source] = -1
        if sets[layer.node] not in pinned:
            streams[sets[layer.node]].writers.append(layer)
    for value in rounded:
        if sets[value.name] in streams:
            streams[sets[value.name]].values[value] = 1
    return [stream for stream in streams.values() if stream.readers]


def choose_scales(
    model: Model,
    stream: ScaledActivations,
    moments: Mapping[WeightedCall, Moments],
    extremes: Extremes,
    limits: Mapping[WeightedCall, int],
) -> Tensor:
    """(channels,): those that leave the least noise in the readers' outputs."""
    bounds = torch.stack([extremes[value] for value in stream.values])  # (values, 2, channels)
    peaks = bounds.abs().amax(1)
    peaks = _floored((peaks / peaks.amax(1, keepdim=True).clamp(min=1e-30)).amax(0), 0.25)
    # (groups, outputs, inputs, taps)
    weights = [_by_channel(model.tensor(x.weight).detach(), len(peaks)) for x in stream.readers]
    norms = [weight.square().sum((1, 3)).flatten() for weight in weights]
    usage = _floored(sum(norm / norm.sum().clamp(min=1e-30) for norm in norms).sqrt(), 0.05)  # type: ignore[union-attr]
    scales = torch.stack(
        [torch.ones_like(peaks), *(peaks**a / usage ** (1 - a) for a in _EXPONENTS)]
    )
    scales /= scales.median(1, keepdim=True).values  # (candidates, channels)

    def spans(bounds: Tensor) -> Tensor:
        scaled = bounds / scales[:, None, None]
        return scaled[:, :, 1].amax(2).clamp(min=1e-12) - scaled[:, :, 0].amin(2).clamp(max=0)

    widening = (spans(bounds) / spans(bounds)[0]).square().mean(1)
    noise = torch.zeros(len(scales))
    for layer, weight, norm in zip(stream.readers, weights, norms, strict=True):
        step = spans(extremes[model.graph.by_name[layer.node].operand][None])[0, 0] / 255
        variances = (moments[layer].squares - moments[layer].mean.square()).clamp(min=0)
        variances = variances.view(len(weight), weight.shape[2], -1).sum(2)  # (groups, inputs)
        largest, grouped = weight.abs().amax(3), scales.view(len(scales), *variances.shape)
        steps = torch.stack([(largest * s[:, None]).amax(2) for s in grouped]) / limits[layer]
        of_weights = (steps.square().sum(2) * (variances / grouped.square()).sum(2)).sum(1)
        of_inputs = step**2 * widening * (scales.square() @ norm)
        signal = (norm @ variances.flatten() / weight.shape[3]).clamp(min=1e-30)
        noise += (of_inputs + _LEFT_BY_GPTQ * of_weights) / signal
    return scales[noise.nan_to_num(torch.inf).argmin()]


def equalize(model: Model, streams: Sequence[ScaledActivations], scales: Sequence[Tensor]) -> Model:
    """The same function, with each stream's channels divided by its scales."""
    editor = GraphEditor(model)
    tensors, by_node = editor.tensors, dict[str, int]()
    for index, (stream, scale) in enumerate(zip(streams, scales, strict=True)):
        for layer in stream.readers:
            weight = _by_channel(tensors[layer.weight], len(scale))
            weight = weight * scale.view(len(weight), 1, -1, 1)
            tensors[layer.weight] = weight.reshape(tensors[layer.weight].shape)
            if not stream.writers:
                by_node[layer.node] = index
        for name in (name for x in stream.writers for name in (x.weight, x.bias) if name):
            tensors[name] = tensors[name] / scale.view(-1, *[1] * (tensors[name].ndim - 1))
    divided: dict[int, Value] = {}
    for node in model.graph.nodes:
        if node.name in by_node:
            if (index := by_node[node.name]) not in divided:
                inverse = editor.store("smoothing", 1 / scales[index])
                divided[index] = editor.call("mul.Tensor", node.operand, inverse)
            node = node.with_args(input=divided[index])
        editor.append(node)
    return editor.finish()


def _commutes(model: Model, node: Node) -> bool:
    """Whether scaling the channels of its operands, on axis 1, scales its result's alike."""
    if not node.operands or not all(map(model.graph.is_activation, node.operands)):
        return False
    if node.kind not in (*_HOMOGENEOUS, "add", "mean", "flatten", "reshape"):
        return False
    shapes = [model.shapes[value].shape for value in (*node.operands, Value(node.name))]
    if len({shape[:2] for shape in shapes}) > 1 or len(shapes[0]) < 2:
        return False
    if node.kind == "add":
        return len(shapes) == 3 and len(shapes[0]) == len(shapes[1])
    if node.kind == "mean":
        return all(axis % len(shapes[0]) > 1 for axis in node.args.get("dim") or [0])
    if node.kind in ("flatten", "reshape"):
        return prod(shapes[0][2:]) == 1
    return len(shapes[0]) == 4 or "2d" not in node.kind


def _by_channel(weight: Tensor, channels: int) -> Tensor:
    groups = channels // weight.shape[1]
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _floored(values: Tensor, share: float) -> Tensor:
    """A channel that calibration hardly saw may yet be used, so it must not be blown up."""
    live = values[values > 0]
    return values + share * live.median() if len(live) else torch.ones_like(values)
