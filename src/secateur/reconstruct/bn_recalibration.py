"""Batch-norm recalibration: new running statistics, with an affine that keeps the function.

Unlike adaptive batch norm (Li et al., EagleEye, 2020), it changes no output. Without it
the first step in training mode, which normalises by the batch, would undo the refit.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from secateur.model.execution import Interpreter, run_with_hooks
from secateur.model.graph import Node
from secateur.model.inputs import real_positions
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class _ChannelMoments:
    def __init__(self, reference: torch.Size) -> None:
        self._reference = reference  # the input's shape in `Model.shapes`
        self.count = 0
        self.sums = torch.zeros(2, 1, dtype=torch.float64)  # of values and of squares, by channel

    def __call__(self, env: Interpreter, node: Node) -> Tensor:
        inputs = env[node.operand]
        if (real := real_positions(env.mask, inputs.shape, self._reference, 1)) is not None:
            inputs = inputs.movedim(1, -1)[real[:, 0]]  # (positions, channels)
        mean, variance = (
            s.double().cpu() for s in torch.batch_norm_update_stats(inputs, None, None, 0)
        )
        count = inputs.numel() // inputs.shape[1]
        self.sums = self.sums + count * torch.stack([mean, variance + mean**2])
        self.count += count
        return env.call(node)


def recalibrate_batch_norms(
    model: Model, calibration: Calibration, progress: Callable[[float], None]
) -> None:
    graph, tensors = model.graph, calibration.tensors(model)
    seen = {
        node.name: _ChannelMoments(model.shapes[node.operand].shape)
        for node in graph.nodes
        if node.kind == "batch_norm"
        and not node["training"]
        and all(graph.is_private(node[name]) for name in _TENSORS)
    }
    # Augmented, since these must be the statistics that training will find.
    for batch in calibration.batches(progress, augment=True) if seen else ():
        run_with_hooks(graph, tensors.__getitem__, *batch.inputs, hooks=seen, mask=batch.mask)
    for name, moments in seen.items():
        node = graph.by_name[name]
        weight, bias, old_mean, old_variance = (model.tensor(node[key].name) for key in _TENSORS)
        mean, square = moments.sums / moments.count
        # A channel that never moved here may still move elsewhere, so it keeps some spread.
        variance = torch.maximum(square - mean**2, 1e-4 * old_variance)
        scale = weight / (old_variance + node["eps"]).sqrt()
        bias += (scale * (mean - old_mean)).float()
        weight.copy_(scale * (variance + node["eps"]).sqrt())
        old_mean.copy_(mean)
        old_variance.copy_(variance)
