"""Convolutions and linears seen alike: as matrices that multiply patches of their input."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from secateur.channels.labels import Axis
from secateur.cost.macs import PRODUCTS
from secateur.model.graph import Node, Stored, Value
from secateur.model.layers import CONVOLUTIONS

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class WeightedLayer:
    """One call of a layer whose weights read channels and write others."""

    node: Node
    layer: str
    inputs: Axis
    result: tuple[Axis, ...]
    """The labels of every axis of its output."""
    transposed: bool
    """Whether the weight's first axis runs over inputs rather than outputs."""

    @property
    def outputs(self) -> Axis:
        return self.result[self.channel_axis]

    @property
    def rank(self) -> int:
        return len(self.result)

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
            padding = self.node["padding"]
            table = _taps(
                inputs.shape[2:],
                weight.shape[2:],
                output[2:],
                tuple(self.node["stride"]),
                padding if isinstance(padding, str) else tuple(padding),
                tuple(self.node["dilation"]),
                self.transposed,
            ).to(at.device)
            # Each image gets one more row, of zeros, for the taps that fall outside it.
            images = functional.pad(rows.view(len(inputs), -1, rows.shape[1]), (0, 0, 0, 1))
            index = table.index_select(0, at % len(table))
            index += (at // len(table) * images.shape[1])[:, None]
            patches = images.flatten(0, 1).index_select(0, index.flatten())
        else:
            patches = rows.index_select(0, at)
        return patches.view(len(at), -1, self.groups, rows.shape[1] // self.groups).movedim(2, 0)


@lru_cache(maxsize=16)
def _taps(
    size: Sizes,
    kernel: Sizes,
    output: Sizes,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
) -> Tensor:
    """(output positions, taps): the input position under each tap, or one past the last."""
    index, inside = torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1, dtype=torch.bool)
    for axis, length in enumerate(size):
        step = stride[axis % len(stride)]  # one value may stand for all axes
        reach = torch.arange(kernel[axis]) * dilation[axis % len(dilation)]
        if isinstance(padding, str):
            margin = int(reach[-1]) // 2 if padding == "same" else 0
        else:
            margin = padding[axis % len(padding)]
        centre = torch.arange(output[axis])[:, None]
        if transposed:
            spot, hit = (centre + margin - reach) // step, (centre + margin - reach) % step == 0
        else:
            spot = centre * step - margin + reach
            hit = torch.ones_like(spot, dtype=torch.bool)
        hit &= (spot >= 0) & (spot < length)
        # (positions so far, positions here, taps so far, taps here)
        index = (index[:, None, :, None] * length + spot[:, None]).flatten(2).flatten(0, 1)
        inside = (inside[:, None, :, None] & hit[:, None]).flatten(2).flatten(0, 1)
    return index.where(inside, prod(size))
