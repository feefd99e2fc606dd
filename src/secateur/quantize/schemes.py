"""The three precisions, each calibrated once for any choice of the layers that it spares."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from secateur.context import Context
from secateur.cost.macs import node_macs
from secateur.evaluation.inference import positions
from secateur.memory import reusing_memory
from secateur.model.graph import Graph, Value
from secateur.model.inputs import Inputs
from secateur.model.module import SHAPE_BATCH, Model
from secateur.model.quantization import Quantization, RoundedWeight, checksum
from secateur.quantize.equalization import choose_scales, equalize, find_streams
from secateur.quantize.folding import WeightedCall, fold
from secateur.quantize.gptq import EIGHT_BITS, FOUR_BITS, SEVEN_BITS, Rounding, round_weight
from secateur.quantize.half_range import HalfRange
from secateur.quantize.placement import ActivationGrid, Placement
from secateur.quantize.sensitivity import Histogram, probe
from secateur.quantize.statistics import Extremes, Moments, collect
from secateur.reconstruct.calibration import Calibration
from secateur.span import Span
from secateur.spec.runtimes import Precision
from secateur.spec.speed import Target

_LEAST_PROBED, _PROBED_PIXELS = 32, 2**21
_FEW, _FEW_PIXELS = 64, 2**16  # samples that fp16 is tried on, and their pixels in one batch
_MOVED_VALUE = 16  # MACs that take about as long as reading or writing one value does
_SMALL_LAYERS = 0.02  # of all weights; the smallest layers up to that share have 8 bits, not 4


class CalibrationSet:
    """The calibration set, and the two passes over it."""

    def __init__(self, context: Context, images: int) -> None:
        self._context, self._images = context, images

    def collect(
        self, model: Model, layers: list[WeightedCall], watched: Mapping[Value, int]
    ) -> tuple[dict[WeightedCall, Moments], Extremes]:
        calibration = Calibration.of(model, self._context, self._images)
        with reusing_memory():
            return collect(model, layers, watched, calibration, self.span("calibrating", 0).report)

    def probe(
        self, model: Model, layers: list[WeightedCall], rounded: Collection[Value]
    ) -> tuple[dict[Value, Histogram], dict[WeightedCall, Tensor]]:
        """On another draw, which shows how far new samples go beyond the first one's extremes."""
        count = min(self._images, max(_LEAST_PROBED, _PROBED_PIXELS // positions(model.card)))
        other = replace(self._context, seed=self._context.seed + 2)
        span = self.span("choosing ranges", 0.2)
        with reusing_memory():
            return probe(model, layers, rounded, Calibration.of(model, other, count), span.report)

    def few(self, model: Model) -> list[Inputs]:
        """Some real inputs; none where the job has no data."""
        if (feed := self._context.feed) is None:
            return []
        split = (feed.train if feed.trainable else feed.report).subset(_FEW, self._context.seed)
        size = max(1, _FEW_PIXELS // positions(model.card))
        return [batch.inputs for batch in islice(split.batches(size), 4)]

    def warn(self, message: str) -> None:
        self._context.reporter.warn(message)

    def span(self, phase: str, start: float) -> Span:
        return Span(self._context.reporter, phase, start, start + 0.2)


class Scheme(ABC):
    """With no `samples` it gives a sketch: a file of the right size and speed, and no use."""

    precision: Precision

    def __init__(
        self,
        source: Model,
        target: Target,
        samples: CalibrationSet | None,
        exclude: Collection[str] = (),
    ) -> None:
        self._source, self._target, self._samples = source, target, samples
        self.model, layers = fold(source)
        self.layers = [layer for layer in layers if layer.name not in exclude]
        self.all_names = list(dict.fromkeys(layer.name for layer in layers))
        self._excluded = {layer.weight for layer in layers if layer.name in exclude}
        self._exclude = exclude

    @abstractmethod
    def quantization(self, spared: Collection[str]) -> Quantization: ...

    def harms(self) -> Mapping[str, float]:
        """For each layer that can be spared, the divergence that rounding it causes."""
        return {}

    def gains(self) -> Mapping[str, float]:
        """For each of those, what not sparing it saves."""
        return {}

    def _record(
        self, graph: Graph, roundings: Mapping[WeightedCall, Rounding], halved: Mapping[str, Tensor]
    ) -> Quantization:
        floats, tensors = self._source.tensors(), self.model.tensors() | dict(halved)
        weights: dict[str, RoundedWeight] = {}
        for layer, rounding in roundings.items():
            # Of the layers that share a weight, the one that needs the fewest bits decides.
            known = weights.get(layer.weight, rounding.weight)
            weights[layer.weight] = min(known, rounding.weight, key=lambda weight: weight.limit)
            if layer.bias:
                tensors[layer.bias] = tensors[layer.bias] + rounding.shift
        changed = {
            name: tensors[name].clone()
            for name in graph.roles.keys() - weights.keys()
            if name not in floats or tensors[name].data_ptr() != floats[name].data_ptr()
        }
        return Quantization(self.precision, checksum(floats.values()), graph, weights, changed)

    def _halved(self, but: Collection[str] = ()) -> dict[str, Tensor]:
        """Each matrix of weights in float16, unless it is excluded or out of that range."""
        names = [
            name
            for name, tensor in self.model.tensors().items()
            if tensor.ndim > 1
            and tensor.dtype == torch.float32
            and name not in (*self._excluded, *but)
            and name.rpartition(".")[0] not in self._exclude
        ]
        return {name: self.model.tensor(name).detach().half() for name in self._range.fit(names)}

    @cached_property
    def _range(self) -> HalfRange:
        return HalfRange(self.model, self._samples.few(self.model) if self._samples else [])

    def _weight_harm(self, layer: WeightedCall, rounding: Rounding, fisher: Tensor) -> float:
        if layer.multiplies:
            return float((rounding.noise * fisher).sum())
        return float(rounding.noise.mean() * fisher.mean())  # a table's rows are not its outputs


class Fp16(Scheme):
    precision = "fp16"

    def quantization(self, spared: Collection[str]) -> Quantization:
        halved = self._halved(but=[x.weight for x in self.layers if x.name in spared])
        record = self._record(self.model.graph, {}, halved)
        if self._target.device != "cuda":  # a CPU computes no faster in fp16
            return record
        if not self._range.holds_arithmetic and self._samples:
            self._samples.warn(
                "the model's values leave the range of fp16, so its file stores the weights in "
                "fp16 and computes in float32"
            )
        return replace(record, half_arithmetic=self._range.holds_arithmetic)


class Int4(Scheme):
    """Weights alone. A layer that is spared has 8 bits."""

    precision = "int4"

    @cached_property
    def _moments(self) -> dict[WeightedCall, Moments]:
        return self._samples.collect(self.model, self.layers, {})[0] if self._samples else {}

    @cached_property
    def _roundings(self) -> dict[tuple[WeightedCall, int], Rounding]:
        return {}

    @cached_property
    def small(self) -> list[str]:
        """The layers whose weights are too few to be worth the harm of four bits."""
        sizes = self.gains()
        room, names = _SMALL_LAYERS * sum(sizes.values()), []
        for name in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[name]) >= 0:
                names.append(name)
        return names

    def quantization(self, spared: Collection[str]) -> Quantization:
        roundings = {
            layer: self._round(layer, EIGHT_BITS if layer.name in spared else FOUR_BITS)
            for layer in self.layers
        }
        return self._record(
            self.model.graph, roundings, self._halved([x.weight for x in roundings])
        )

    def harms(self) -> Mapping[str, float]:
        assert self._samples
        _, fisher = self._samples.probe(self.model, self.layers, ())
        return _totals(
            (x.name, self._weight_harm(x, self._round(x, FOUR_BITS), fisher[x]))
            for x in self.layers
        )

    def gains(self) -> Mapping[str, float]:
        """In bytes, at most: half of one for each weight, and two for each output's scale."""
        weights = {layer.weight: layer.name for layer in self.layers}
        sizes = ((name, self.model.tensor(key).shape) for key, name in weights.items())
        totals = _totals((name, size.numel() / 2 + 2 * size[0]) for name, size in sizes)
        return {layer.name: totals.get(layer.name, 1) for layer in self.layers}

    def _round(self, layer: WeightedCall, limit: int) -> Rounding:
        if (layer, limit) not in self._roundings:
            weight, moments = self.model.tensor(layer.weight).detach(), self._moments.get(layer)
            self._roundings[layer, limit] = round_weight(weight, limit, moments)
            if self._samples:
                done = self.layers.index(layer) / len(self.layers)
                self._samples.span("rounding", 0.4).report(done)
        return self._roundings[layer, limit]


class Int8(Scheme):
    """Weights by output channel and activations as uint8. A layer that is spared stays float."""

    precision = "int8"

    def __init__(
        self,
        source: Model,
        target: Target,
        samples: CalibrationSet | None,
        exclude: Collection[str] = (),
    ) -> None:
        super().__init__(source, target, samples, exclude)
        self._limits = {layer: self._limit(layer) for layer in self.layers}
        moments = self._equalize()
        self._placement = Placement(self.model, self.layers)
        owners = list(dict.fromkeys(self._placement.owners.values()))
        self._grids = {value: ActivationGrid(1 / (256 + n), 0) for n, value in enumerate(owners)}
        self._grid_harms: dict[Value, float] = {}
        if samples:
            histograms, self._fisher = samples.probe(self.model, self.layers, owners)
            for value, histogram in histograms.items():
                self._grids[value], self._grid_harms[value] = histogram.best_grid()
        self._roundings: dict[WeightedCall, Rounding] = {}
        for layer in self.layers:
            self._roundings[layer] = self._round(layer, moments.pop(layer, None))
            if samples:
                samples.span("rounding", 0.4).report(len(self._roundings) / len(self.layers))

    def quantization(self, spared: Collection[str]) -> Quantization:
        roundings = {x: rounding for x, rounding in self._roundings.items() if x.name not in spared}
        placement = Placement(self.model, roundings)
        # With fewer layers a moved value may own its grid, which is then the one that it had.
        grids = {v: self._grids[self._placement.owners[v]] for v in placement.owners}
        record = self._record(placement.apply(grids), roundings, {})
        return replace(record, saturates=self._target.processor != "any")

    def harms(self) -> Mapping[str, float]:
        return _totals(
            (
                layer.name,
                self._weight_harm(layer, rounding, self._fisher[layer])
                + sum(self._grid_harms[v] for v in self._placement.touched.get(layer.node, ())),
            )
            for layer, rounding in self._roundings.items()
        )

    def gains(self) -> Mapping[str, float]:
        """The time of each layer, estimated from its MACs and the values that it moves."""
        model, macs = self.model, node_macs(self.model)

        def work(layer: WeightedCall) -> float:
            ends = model.shapes[[model.graph.by_name[layer.node].operands[0], Value(layer.node)]]
            moved = sum(end.numel() for end in ends) / SHAPE_BATCH
            return macs.get(layer.node, 0) + _MOVED_VALUE * (
                moved + model.tensor(layer.weight).numel()
            )

        return _totals((layer.name, work(layer)) for layer in self.layers)

    def _limit(self, layer: WeightedCall) -> int:
        """Without VNNI, x86 sums pairs of products in 16 bits, which takes 7-bit weights."""
        outputs, inputs = self.model.tensor(layer.weight).shape[:2]
        groups = self.model.graph.by_name[layer.node].args.get("groups", 1)
        depthwise = inputs == 1 and 1 < groups == outputs  # its kernels sum in 32 bits
        overflows = self._target.processor == "any" and layer.multiplies and not depthwise
        return SEVEN_BITS if overflows else EIGHT_BITS

    def _equalize(self) -> dict[WeightedCall, Moments]:
        """Even out the model's channels, and give the moments of the result."""
        model, moments = self.model, dict[WeightedCall, Moments]()
        streams = find_streams(model, self.layers, Placement(model, self.layers).owners)
        if self._samples:
            watched = {value: axis for stream in streams for value, axis in stream.values.items()}
            moments, extremes = self._samples.collect(model, self.layers, watched)
            scales = [choose_scales(model, s, moments, extremes, self._limits) for s in streams]
            for stream, scale in zip(streams, scales, strict=True):
                moments |= {layer: moments[layer].divided(scale) for layer in stream.readers}
        else:
            firsts = (next(iter(stream.values.items())) for stream in streams)
            widths = (model.shapes[value].shape[axis] for value, axis in firsts)
            # All different, since an exporter would drop a product by 1 and merge equal ones.
            scales = [torch.full([width], 1.5 + n / 1024) for n, width in enumerate(widths)]
        self.model = equalize(model, streams, scales)
        return moments

    def _round(self, layer: WeightedCall, moments: Moments | None) -> Rounding:
        weight, limit = self.model.tensor(layer.weight).detach(), self._limits[layer]
        if not layer.bias:
            return round_weight(weight, limit, None)
        # The bias is an int32, whose step is the product of the input's and the weight's.
        bias = self.model.tensor(layer.bias).detach()
        grid = self._grids[self._placement.owners[self.model.graph.by_name[layer.node].operand]]
        rounding = round_weight(weight, limit, moments, bias.abs() / grid.scale / 2**29)
        step = grid.scale * rounding.weight.scales[:, 0]
        return replace(rounding, shift=((bias + rounding.shift) / step).round() * step - bias)


SCHEMES: dict[Precision, type[Scheme]] = {"int8": Int8, "fp16": Fp16, "int4": Int4}


def _totals(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, amount in pairs:
        totals[name] += amount
    return dict(totals)
