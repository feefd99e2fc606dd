"""Taylor importance (Molchanov et al., 2019): the squared gradient of a gate on each channel.

The gradient is that of the task's Fisher probe, so it needs no labels.
"""

from collections.abc import Callable

import torch

from secateur.channels.analysis import Channels
from secateur.channels.gates import gate_hooks
from secateur.prune.allocation import FixedScores, with_scarcity
from secateur.reconstruct.calibration import Calibration, fisher_probe


def score_by_taylor(
    channels: Channels, calibration: Calibration, progress: Callable[[float], None]
) -> FixedScores:
    model, generator = channels.model, calibration.generator()
    tensors = calibration.tensors(model)
    gates = torch.ones(channels.count, device=calibration.device, requires_grad=True)
    losses = torch.zeros(channels.count, dtype=torch.float64)
    for batch in calibration.batches(progress):
        # The gradients of separate images are independent, so small batches lose little.
        for start in range(0, len(batch), 4):
            with torch.enable_grad():
                hooks = gate_hooks(channels, gates)
                probe = fisher_probe(model, tensors, batch[start : start + 4], hooks, generator)
                (gradient,) = torch.autograd.grad(probe, gates, materialize_grads=True)
            losses += gradient.cpu().square()
    return FixedScores(with_scarcity(channels, losses.numpy()))
