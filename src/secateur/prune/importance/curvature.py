"""Each layer's share of the loss's curvature, as a product of input and output statistics.

Changing a layer's weights by D costs about tr(G D H Dᵀ). With Δ one image's gradient of the
weights, G is the mean of Δ Δᵀ, and H, scaled to a trace of one, comes half from Δᵀ Δ and half from
the plain second moment of the input patches.

Δ sums over positions before it is squared. Squaring each position on its own, as K-FAC does
(Martens and Grosse, 2015), misses that smooth errors add up under a smooth gradient, and so
undervalues the last layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.channels.analysis import Channels
from secateur.channels.columns import mixing_readers
from secateur.channels.gates import recurrent_gate_hooks
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.products import gram
from secateur.reconstruct.calibration import Calibration, fisher_probe
from secateur.reconstruct.regression import (
    damped_factor,
    input_ranges,
    sample_rows,
    wanted_rows,
)
from secateur.reconstruct.statistics import Observation, observe_layers

_SKETCH_ROWS = 1024
_PATCH_FLOATS = 2**24
_GATE_BATCH = 8  # separate samples have independent gradients, so small batches lose little


@dataclass(frozen=True)
class Curvature:
    """Columns of one layer that can stand in for each other: one group's, or part of a wide one."""

    units: NDArray[np.int64]
    """(columns,): the unit that each reads."""
    inverse: Tensor
    """(columns, columns): P, the inverse of the damped H."""
    weights: Tensor
    """(columns, rank): the weights times a root of G, so that plain squared error is loss."""


class _Moments:
    """Accumulates one layer's H and G. It sees Δ only through random projections."""

    def __init__(self, reader: WeightedLayer, images: int, generator: torch.Generator) -> None:
        self._reader, self._images, self._generator = reader, images, generator
        self._rows = self._batches = 0
        self._mean: Tensor | float = 0.0  # of the patches so far, (groups, 1, columns)
        self._moments: list[Tensor] = []  # for each range of inputs, (groups, columns, columns)
        # Rows added at random places with random signs keep G, at a cost linear in the width.
        self._sketch = torch.zeros(_SKETCH_ROWS, len(reader.outputs), device=generator.device)

    def __call__(self, seen: Observation) -> None:
        self._weight, gradient, share = seen.weight, seen.gradient, seen.share
        reader, matrix = self._reader, self._reader.matrix(seen.weight)
        rows = reader.rows(gradient)
        at = self._windows(
            len(gradient) if gradient.ndim > 1 else 1, len(rows), matrix[:, 0].numel()
        )
        # Both (groups, samples, positions, columns or outputs).
        x = seen.patches(at.flatten()).flatten(2).unflatten(1, at.shape)
        g = (
            rows[at].unflatten(2, (reader.groups, -1)).movedim(2, 0)
            * (len(rows) / at.numel()) ** 0.5
        )

        count = ceil(wanted_rows(matrix) / 3 * share)  # ranking needs fewer rows than solving
        real = None if seen.real is None else seen.real[at.flatten()]
        plain = x.flatten(1, 2)[:, sample_rows(at.numel(), count, self._generator, real)]
        if not plain.numel():
            return
        self._batches += 1
        if seen.centred:
            self._mean += (plain.mean(1, keepdim=True) - self._mean) / self._batches
            x -= torch.as_tensor(self._mean)[:, None]
            plain -= self._mean
        pooled = self._project(g, x, ceil(count / len(at)))
        pooled *= (plain.norm(dim=(1, 2)) / (pooled.norm(dim=(1, 2)) + 1e-30))[:, None, None]
        self._add_moments(torch.cat([plain, pooled], 1).unflatten(2, matrix.shape[2:]), matrix)
        self._add_to_sketch(self._project(x, g, max(4, ceil(2 * _SKETCH_ROWS * share / len(at)))))

    def _windows(self, samples: int, rows: int, floats: int) -> Tensor:
        """(samples, positions): every row, or where that is too much, one run from each sample."""
        positions, device = rows // samples, self._generator.device
        length = min(positions, max(1, _PATCH_FLOATS // (samples * floats)))
        start = torch.randint(
            positions - length + 1, (samples, 1), generator=self._generator, device=device
        )
        start += torch.arange(samples, device=device)[:, None] * positions
        return start + torch.arange(length, device=device)

    def _project(self, left: Tensor, right: Tensor, count: int) -> Tensor:
        """Random mixtures of the rows of each sample's leftᵀ right, as (groups, rows, width)."""
        groups, samples, positions, width = left.shape
        count = min(count, width, 4 * positions)
        mix = torch.randn(
            groups, samples, count, width, generator=self._generator, device=left.device
        )
        return (mix @ left.mT @ right).flatten(1, 2) / count**0.5

    def _add_moments(self, patches: Tensor, matrix: Tensor) -> None:
        for place, inputs in enumerate(input_ranges(matrix)):
            if not self._rows:
                self._moments.append(gram(patches[..., inputs].flatten(2)))
            else:
                gram(patches[..., inputs].flatten(2), into=self._moments[place])
        self._rows += patches.shape[1]

    def _add_to_sketch(self, rows: Tensor) -> None:
        rows = rows.movedim(0, 1).flatten(1)
        draws = torch.randint(
            2 * _SKETCH_ROWS, (len(rows),), generator=self._generator, device=rows.device
        )
        self._sketch.index_add_(0, draws // 2, rows * (draws % 2 * 2 - 1)[:, None])

    def blocks(self, channels: Channels) -> list[Curvature]:
        if not self._moments:
            return []  # no gradient comes this way
        matrix = self._reader.matrix(self._weight)
        groups, _, taps, _ = matrix.shape
        units = channels.unit[self._reader.inputs].reshape(groups, -1)
        sketch = self._sketch.view(_SKETCH_ROWS, groups, -1).movedim(1, 0)
        root = torch.linalg.qr(sketch, mode="r").R / self._images**0.5  # RᵀR = G
        trace = torch.stack([moment.diagonal(0, 1, 2).sum(1) for moment in self._moments]).sum(0)
        blocks = []
        for inputs in input_ranges(matrix):
            moment = self._moments.pop(0).div_(trace.view(-1, 1, 1) + 1e-30)
            factor = damped_factor(moment, self._rows // 2, convolves=self._reader.convolves)
            inverse = torch.cholesky_inverse(factor)
            weights = (root @ matrix[..., inputs].flatten(2)).mT.contiguous()
            blocks += [
                Curvature(np.tile(units[group, inputs], taps), inverse[group], weights[group])
                for group in range(groups)
            ]
        return blocks


def measure_curvature(
    channels: Channels, calibration: Calibration, progress: Callable[[float], None]
) -> list[Curvature]:
    generator = calibration.generator()
    observers = [(r, _Moments(r, len(calibration), generator)) for r in mixing_readers(channels)]
    observe_layers(channels.model, observers, calibration, generator, progress)
    blocks = []
    for _, moments in observers:
        blocks += moments.blocks(channels)
        progress(1)
    return blocks + _recurrent_curvature(channels, calibration, lambda _: progress(1))


def _recurrent_curvature(
    channels: Channels, calibration: Calibration, progress: Callable[[float], None]
) -> list[Curvature]:
    """What recurrent layers lose, by a gate on each unit. With no refit, no column stands in."""
    gates = torch.ones(channels.count, device=calibration.device, requires_grad=True)
    if not (hooks := recurrent_gate_hooks(channels, gates)):
        return []
    model, generator = channels.model, calibration.generator()
    tensors, losses = calibration.tensors(model), torch.zeros_like(gates)
    for batch in calibration.batches(progress):
        for start in range(0, len(batch), _GATE_BATCH):
            with torch.enable_grad():
                probe = fisher_probe(
                    model, tensors, batch[start : start + _GATE_BATCH], hooks, generator
                )
                (gradient,) = torch.autograd.grad(probe, gates, materialize_grads=True)
            losses += gradient.square() / len(calibration)
    units = np.flatnonzero(losses.cpu())
    identity = torch.eye(len(units), device=losses.device)
    return [Curvature(units, identity, losses[units, None].sqrt())]
