"""What one forward pass over the calibration set shows of the activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Hook, Interpreter, run_with_hooks
from secateur.model.graph import Node, Value
from secateur.model.inputs import real_positions
from secateur.model.module import Model
from secateur.quantize.folding import WeightedCall
from secateur.reconstruct.calibration import Calibration

_WIDEST_BLOCK = 768
_ROWS_PER_COLUMN, _ROWS_PER_SAMPLE, _LEAST_ROWS = 8, 48, 1024

Extremes = dict[Value, Tensor]
"""(2, channels): the least and the greatest value of each channel."""


@dataclass(frozen=True)
class Moments:
    """Of the patches that a layer's weight multiplies, with columns in the weight's order."""

    mean: Tensor
    """(groups, columns)"""
    products: Tensor
    """(groups, blocks, width, width): E[x xᵀ], for the blocks on its diagonal."""
    rows: int

    def __add__(self, other: "Moments") -> "Moments":
        rows = self.rows + other.rows
        share = other.rows / rows
        return Moments(
            self.mean.lerp(other.mean, share), self.products.lerp(other.products, share), rows
        )

    @property
    def squares(self) -> Tensor:
        """(groups, columns): E[x²]."""
        return self.products.diagonal(0, -2, -1).flatten(1)[:, : self.mean.shape[1]]

    def divided(self, scales: Tensor) -> "Moments":
        """For inputs that are divided by a scale for each channel."""
        inverse = 1 / scales.view(len(self.mean), -1)
        inverse = inverse.repeat_interleave(self.mean.shape[1] // inverse.shape[1], 1)
        blocks = in_blocks(inverse)
        products = self.products * blocks[..., None] * blocks[..., None, :]
        return Moments(self.mean * inverse, products, self.rows)


def in_blocks(columns: Tensor, fill: float = 0) -> Tensor:
    """(..., columns) as (..., blocks, width), with the last block filled up."""
    blocks = ceil(columns.shape[-1] / _WIDEST_BLOCK)
    if missing := -columns.shape[-1] % blocks:
        columns = functional.pad(columns, (0, missing), value=fill)
    return columns.unflatten(-1, (blocks, -1))


def real_rows(model: Model, value: Value, x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """An activation as (positions, channels), less its padding."""
    rows = x.movedim(axis, -1).reshape(-1, x.shape[axis])
    real = real_positions(mask, x.shape, model.shapes[value].shape, axis)
    return rows if real is None else rows[real.movedim(axis, -1).flatten()]


@torch.no_grad()
def collect(
    model: Model,
    layers: Sequence[WeightedCall],
    watched: Mapping[Value, int],
    calibration: Calibration,
    progress: Callable[[float], None],
) -> tuple[dict[WeightedCall, Moments], Extremes]:
    """The moments of each layer that can be refitted, and the extremes along the `watched` axes."""
    moments: dict[WeightedCall, Moments] = {}
    extremes: Extremes = {}
    fitted = {layer.node: layer for layer in layers if layer.bias}
    generator, seen = calibration.generator(), set[Value]()

    def hook(layer: WeightedCall | None, env: Interpreter, node: Node) -> Any:
        for value in node.operands:
            if isinstance(value, Value) and value in watched and value not in seen:
                seen.add(value)
                if len(rows := real_rows(model, value, env[value], env.mask, watched[value])):
                    both = torch.stack([rows.amin(0), rows.amax(0)]).cpu()
                    both = torch.cat([both, extremes.get(value, both)])
                    extremes[value] = torch.stack([both.amin(0), both.amax(0)])
        output = env.call(node)
        if layer and (new := _moments(model, layer, env, output, len(calibration), generator)):
            moments[layer] = moments[layer] + new if layer in moments else new
        return output

    hooks: dict[str, Hook] = {n.name: partial(hook, fitted.get(n.name)) for n in model.graph.nodes}
    tensors = calibration.tensors(model)
    for batch in calibration.batches(progress):
        seen.clear()
        inputs = (tensor.clone() for tensor in batch.inputs)  # a model may write into them
        run_with_hooks(model.graph, tensors.__getitem__, *inputs, hooks=hooks, mask=batch.mask)
    on_cpu = {k: Moments(m.mean.cpu(), m.products.cpu(), m.rows) for k, m in moments.items()}
    return on_cpu, extremes


def _moments(
    model: Model,
    layer: WeightedCall,
    env: Interpreter,
    output: Tensor,
    samples: int,
    generator: torch.Generator,
) -> Moments | None:
    """Of this batch's share of the patches, drawn from the positions that are not padding."""
    node, axis = model.graph.by_name[layer.node], layer.channel_axis
    x, weight = env[node.operand], env[node["weight"]]
    shape = list(output.shape)
    shape[axis] = 1
    places = torch.arange(prod(shape), device=x.device).view(shape)
    places = real_rows(model, Value(node.name), places, env.mask, axis)[:, 0]
    width = min(weight[0].numel(), _WIDEST_BLOCK)
    wanted = max(_LEAST_ROWS, min(_ROWS_PER_COLUMN * width, _ROWS_PER_SAMPLE * samples))
    if len(places) > (count := ceil(wanted * env.batch / samples)):
        places = places[torch.randint(len(places), (count,), generator=generator, device=x.device)]
    if not len(places):
        return None
    reader = WeightedLayer(node, layer.name, np.arange(x.shape[axis]), (), transposed=False)
    patches = reader.patches(x, weight, output.shape, places).mT.flatten(2)
    blocks = in_blocks(patches).transpose(1, 2)  # (groups, blocks, rows, width)
    return Moments(patches.mean(1), (blocks.mT @ blocks).div_(len(places)), len(places))
