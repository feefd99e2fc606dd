"""Scoring by the first-order change of the loss when a channel is switched off."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from secateur.channels.analysis import Channels
from secateur.channels.columns import mixing_readers
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Interpreter
from secateur.model.graph import Node
from secateur.prune.allocation import FixedScores, with_scarcity
from secateur.reconstruct.calibration import Calibration, Watcher, probe, watch


def score_by_taylor(
    channels: Channels, calibration: Calibration, progress: Callable[[float], None]
) -> FixedScores:
    """The squared gradient of a gate on each unit (Molchanov et al., 2019), batch by batch."""
    model, generator = channels.model, calibration.generator()
    tensors = calibration.tensors(model)
    gates = torch.ones(channels.count, device=calibration.device, requires_grad=True)
    losses = torch.zeros(channels.count, dtype=torch.float64)
    for batch in calibration.batches(progress):
        # The gradients of separate images are independent, so small batches lose little.
        for images in batch.split(4):
            with torch.enable_grad():
                output = watch(model, tensors, images, gated_readers(channels, gates))
                (gradient,) = torch.autograd.grad(
                    probe(model, output, generator), gates, materialize_grads=True
                )
            losses += gradient.cpu().square()
    return FixedScores(with_scarcity(channels, losses.numpy()))


def gated_readers(channels: Channels, gates: Tensor) -> dict[str, Watcher]:
    """Watchers that scale what each layer reads, by one gate for each unit."""

    def call(reader: WeightedLayer, env: Interpreter, node: Node) -> Tensor:
        source = env[reader.source]
        gate = gates[torch.from_numpy(channels.unit[reader.inputs])]
        gated = source * gate.view(-1, *[1] * (source.ndim - 2 if reader.convolves else 0))
        return env.call(node.with_args(**{reader.source_argument: gated}))

    return {reader.node.name: partial(call, reader) for reader in mixing_readers(channels)}
