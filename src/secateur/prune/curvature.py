"""Each layer's share of the loss's curvature, as a product of input and output statistics.

Changing a layer's weights by D costs about tr(G D H Dᵀ), where H is the second moment of its
input patches and G that of the gradient at its output.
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
from secateur.channels.readers import Reader
from secateur.model.execution import Frame
from secateur.model.graph import Node
from secateur.prune.calibration import Calibration, probe, watch
from secateur.prune.refit import intercept_of
from secateur.prune.regression import damped, input_ranges, sample_rows, wanted_rows

_SKETCH_ROWS = 1024


@dataclass(frozen=True)
class Block:
    """Columns of one layer that can stand in for each other: one group's, or part of a wide one."""

    units: NDArray[np.int64]
    """(columns,): the unit that each reads."""
    inverse: Tensor
    """(columns, columns): P, the inverse of the damped H."""
    weights: Tensor
    """(columns, rank): the weights times a root of G, so that plain squared error is loss."""


class _Collector:
    """Watches one reader, forward and backward."""

    def __init__(
        self, reader: Reader, calibration: Calibration, generator: torch.Generator
    ) -> None:
        self.reader, self._images, self._generator = reader, len(calibration), generator
        self._rows = 0
        self._sums: list[Tensor] = []  # for each range of inputs, (groups, 1, columns)
        self._moments: list[Tensor] = []  # and (groups, columns, columns)
        # Adding gradients into random rows with random signs keeps G, at a cost linear in width.
        self._sketch = torch.zeros(_SKETCH_ROWS, len(reader.outputs), device=calibration.device)

    def __call__(self, frame: Frame, node: Node) -> Tensor:
        output = frame.call(node)
        if not output.requires_grad:
            output = output.requires_grad_().clone()
        output.register_hook(self._add_gradient)
        with torch.no_grad():
            self._add_inputs(frame, output)
        return output

    def _add_inputs(self, frame: Frame, output: Tensor) -> None:
        reader, weight = self.reader, frame[self.reader.weight]
        self._matrix = reader.matrix(weight.detach())  # (groups, outputs, taps, inputs)
        count = ceil(wanted_rows(self._matrix, scoring=True) * frame.batch / self._images)
        at = sample_rows(output.numel() // len(reader.outputs), count, self._generator)
        patches = reader.patches(frame[reader.source], weight, output.shape, at)
        for place, inputs in enumerate(input_ranges(self._matrix)):
            rows = patches[..., inputs].flatten(2)  # (groups, rows, columns)
            if not self._rows:
                self._sums.append(torch.zeros_like(rows[:, :1]))
                self._moments.append(rows.new_zeros(len(rows), rows.shape[2], rows.shape[2]))
            self._sums[place] += rows.sum(1, keepdim=True)
            self._moments[place].baddbmm_(rows.mT, rows)
        self._rows += len(at)

    def _add_gradient(self, gradient: Tensor) -> None:
        rows = self.reader.rows(gradient)
        draws = torch.randint(
            2 * _SKETCH_ROWS, (len(rows),), generator=self._generator, device=rows.device
        )
        self._sketch.index_add_(0, draws // 2, rows * (draws % 2 * 2 - 1)[:, None])

    def blocks(self, channels: Channels) -> list[Block]:
        groups, _, taps, _ = self._matrix.shape
        units = channels.unit[self.reader.inputs].reshape(groups, -1)
        sketch = self._sketch.view(_SKETCH_ROWS, groups, -1).movedim(1, 0)
        root = torch.linalg.qr(sketch, mode="r").R / self._images**0.5  # RᵀR = G
        centred = intercept_of(channels.model.graph, self.reader) is not None
        blocks = []
        for inputs in input_ranges(self._matrix):
            moment, mean = self._moments.pop(0) / self._rows, self._sums.pop(0) / self._rows
            inverse = torch.cholesky_inverse(damped(moment, mean if centred else None, self._rows))
            weights = (root @ self._matrix[..., inputs].flatten(2)).mT.contiguous()
            blocks += [
                Block(np.tile(units[group, inputs], taps), inverse[group], weights[group])
                for group in range(groups)
            ]
        return blocks


def measure_curvature(
    channels: Channels, calibration: Calibration, progress: Callable[[float], None]
) -> list[Block]:
    model, generator = channels.model, calibration.generator()
    tensors = calibration.tensors(model)
    collectors = {
        reader.node.name: _Collector(reader, calibration, generator)
        for reader in mixing_readers(channels)
    }
    for images in calibration.batches(progress):
        with torch.enable_grad():
            probe(model, watch(model, tensors, images, collectors), generator).backward()
    blocks = []
    for collector in collectors.values():
        blocks += collector.blocks(channels)
        progress(1)
    return blocks
