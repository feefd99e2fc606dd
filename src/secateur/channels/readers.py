"""Convolutions and linears seen alike: as matrices that multiply patches of their input."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.channels.labels import Axis
from secateur.cost.macs import PRODUCTS
from secateur.model.graph import Graph, Node, Stored, Value
from secateur.model.layers import CONVOLUTIONS


@dataclass(frozen=True)
class Reader:
    """One call of a layer whose weights read channels and write others."""

    node: Node
    layer: str
    inputs: Axis
    outputs: Axis
    rank: int
    """Of its input and its output."""
    transposed: bool
    """Whether the weight's first axis runs over inputs rather than outputs."""

    @property
    def source_argument(self) -> str:
        return PRODUCTS.get(self.node.kind, PRODUCTS["linear"])[0]

    @property
    def source(self) -> Value | Stored:
        return self.node[self.source_argument]

    @property
    def weight(self) -> Value | Stored:
        return self.node[PRODUCTS.get(self.node.kind, PRODUCTS["linear"])[1]]

    @property
    def groups(self) -> int:
        return self.node.args.get("groups", 1)

    @property
    def convolves(self) -> bool:
        return self.node.kind in CONVOLUTIONS

    @property
    def depthwise(self) -> bool:
        """A depthwise layer mixes nothing: an input channel takes its outputs along."""
        return 1 < self.groups == len(self.inputs)

    @property
    def channel_axis(self) -> int:
        return 1 if self.convolves else -1

    def narrowed(self, graph: Graph, stays: NDArray[np.bool_]) -> "Reader":
        """The same call in a cut graph, given a flag for each label."""
        inputs, outputs = (axis[stays[axis]] for axis in (self.inputs, self.outputs))
        return replace(self, node=graph.by_name[self.node.name], inputs=inputs, outputs=outputs)

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (groups, outputs, taps, inputs), with outputs and inputs of one group."""
        blocks = weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)
        return blocks.permute(0, 2, 3, 1) if self.transposed else blocks.permute(0, 1, 3, 2)

    def unmatrix(self, matrix: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `matrix`."""
        blocks = matrix.permute(0, 3, 1, 2) if self.transposed else matrix.permute(0, 1, 3, 2)
        return blocks.reshape(shape)

    def rows(self, activation: Tensor) -> Tensor:
        """An input or output as (positions, channels), over the whole batch."""
        moved = activation.movedim(self.channel_axis, -1)
        return moved.reshape(-1, moved.shape[-1])

    def patches(self, inputs: Tensor, weight: Tensor, output: torch.Size, at: Tensor) -> Tensor:
        """What the weight multiplies at the output rows `at`: (groups, rows, taps, inputs)."""
        rows = self.rows(inputs)
        if self.convolves:
            index, inside = self._taps(inputs.shape[2:], weight.shape[2:], output[2:], at)
            patches = rows.index_select(0, index.flatten()).mul_(inside.reshape(-1, 1))
        else:
            patches = rows.index_select(0, at)
        return patches.view(len(at), -1, self.groups, rows.shape[1] // self.groups).movedim(2, 0)

    def _taps(
        self, size: torch.Size, kernel: torch.Size, output: torch.Size, at: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The input row under each tap, and whether it is inside the input: (rows, taps) both."""
        index = (at // prod(output))[:, None]
        inside = torch.ones_like(index, dtype=torch.bool)
        for axis, length in enumerate(size):
            stride, dilation = (self._setting(name, axis) for name in ("stride", "dilation"))
            reach = torch.arange(kernel[axis], device=at.device) * dilation
            if isinstance(self.node["padding"], str):
                padding = int(reach[-1]) // 2 if self.node["padding"] == "same" else 0
            else:
                padding = self._setting("padding", axis)
            centre = (at // prod(output[axis + 1 :]) % output[axis])[:, None]
            if self.transposed:
                spot, missed = (
                    (centre + padding - reach) // stride,
                    (centre + padding - reach) % stride,
                )
            else:
                spot, missed = centre * stride - padding + reach, torch.zeros_like(reach)
            hit = (spot >= 0) & (spot < length) & (missed == 0)
            index = (index[:, :, None] * length + spot.clamp(0, length - 1)[:, None]).flatten(1)
            inside = (inside[:, :, None] & hit[:, None]).flatten(1)
        return index, inside

    def _setting(self, name: str, axis: int) -> int:
        values = self.node[name]
        return values[axis if len(values) > 1 else 0]
