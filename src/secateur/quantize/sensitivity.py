"""How much the task minds an error in each activation, and the grids that it minds least.

An error e at a value whose Fisher probe has the gradient g raises the task's divergence by about
g²e²/2. So each activation's values are counted with g² as their weight.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from secateur.model.execution import Interpreter
from secateur.model.graph import Node, Value
from secateur.model.module import Model
from secateur.quantize.folding import WeightedCall
from secateur.quantize.placement import ActivationGrid
from secateur.quantize.statistics import real_rows
from secateur.reconstruct.calibration import Calibration, fisher_probe

# One bin for each bfloat16 number, so that no bounds have to be known beforehand.
_BINS = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
# Short of 1, so that a grid lies within the bounds of a ReLU6 and can do its work.
_SHARES = 0.9999 * 2 ** torch.linspace(0, -5, 61)
_CLIPPING = 4.0  # neighbours are clipped the same way, so their errors add up as rounding's do not


@dataclass
class Histogram:
    weights: Tensor = field(default_factory=lambda: torch.zeros(len(_BINS)))
    low: float = 0.0
    high: float = 0.0

    def cover(self, values: Tensor) -> None:
        if values.numel():
            low, high = values.nan_to_num(0, 0, 0).aminmax()
            self.low, self.high = min(self.low, float(low)), max(self.high, float(high))

    def add(self, values: Tensor, gradients: Tensor) -> None:
        # What mattered little in these few samples may matter in others.
        squares = gradients.square().flatten().nan_to_num_(0, 0, 0)
        squares += squares.mean()
        bins = values.bfloat16().view(torch.int16).flatten().int().add_(2**15)
        self.weights += bins.bincount(squares, len(_BINS)).cpu() / 2

    def best_grid(self) -> tuple[ActivationGrid, float]:
        """With the harm that it does."""
        used = (self.weights > 0) & (_BINS != 0) & _BINS.isfinite()
        values, weights = _BINS[used].double(), self.weights[used].double()
        lows, highs = (_SHARES.double() * bound for bound in (self.low, self.high or 1e-6))
        below = (lows[:, None] - values).clamp(min=0).square() @ weights
        above = (values - highs[:, None]).clamp(min=0).square() @ weights
        steps = (highs - lows[:, None]) / 255
        harms = _CLIPPING * (below[:, None] + above) + steps.square() / 12 * weights.sum()
        low, high = divmod(int(harms.argmin()), len(highs))
        scale = float(steps[low, high].float())
        return ActivationGrid(scale, round(-float(lows[low]) / scale)), float(harms[low, high])


def probe(
    model: Model,
    layers: Sequence[WeightedCall],
    rounded: Collection[Value],
    calibration: Calibration,
    progress: Callable[[float], None],
) -> tuple[dict[Value, Histogram], dict[WeightedCall, Tensor]]:
    """A histogram of each rounded value, and the sum of g² at each output of each layer."""
    histograms = {value: Histogram() for value in rounded}
    fisher: dict[WeightedCall, Tensor] = defaultdict(lambda: torch.zeros(()))
    by_value = {Value(layer.node): layer for layer in layers}

    def watch(value: Value, x: Tensor, mask: Tensor | None) -> Tensor:
        layer, histogram = by_value.get(value), histograms.get(value)
        if layer is None and histogram is None:
            return x
        x = x if x.requires_grad else x.detach().requires_grad_().clone()
        axis = layer.channel_axis if layer else 1 if x.ndim == 4 and mask is None else -1
        if mask is not None and not layer and x.ndim == 3 and x.shape[1] != mask.shape[1]:
            axis = 1  # a convolution along the sequence
        values = real_rows(model, value, x.detach(), mask, axis) if histogram else x.new_empty(0)
        if histogram:
            histogram.cover(values)

        def backward(gradient: Tensor) -> None:
            gradient = real_rows(model, value, gradient, mask, axis)
            if layer:
                fisher[layer] = fisher[layer] + gradient.square().sum(0).cpu()
            if histogram:
                histogram.add(values, gradient)

        x.register_hook(backward)
        return x

    def hook(env: Interpreter, node: Node) -> Any:
        if torch.is_tensor(made := env.call(node)):
            return watch(Value(node.name), made, env.mask)
        return [watch(Value(node.name, item), x, env.mask) for item, x in enumerate(made)]

    names = {value.name for value in (*histograms, *by_value)}
    tensors, generator = calibration.tensors(model), calibration.generator()
    for batch in calibration.batches(progress):
        with torch.enable_grad():
            watched = partial(watch, mask=batch.mask)
            inputs = tuple(map(watched, map(Value, model.graph.inputs), batch.inputs))
            hooks = dict.fromkeys(names, hook)
            fisher_probe(model, tensors, replace(batch, inputs=inputs), hooks, generator).backward()
    return histograms, fisher
