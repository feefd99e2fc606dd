"""One forward and backward pass over the calibration set, observed at every chosen layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from secateur.channels.weighted_layers import WeightedLayer
from secateur.evaluation.inference import full_precision
from secateur.model.execution import Interpreter
from secateur.model.graph import Node, Value
from secateur.model.inputs import real_positions
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration, fisher_probe
from secateur.reconstruct.graph_patterns import intercept_of


@dataclass(frozen=True)
class Observation:
    """One layer on one batch."""

    layer: WeightedLayer
    inputs: Tensor
    weight: Tensor
    gradient: Tensor
    """Of the Fisher probe, at the layer's output. Zero at padding."""
    real: Tensor | None
    """(rows,): which of the output's rows are not padding."""
    share: float
    """The batch's part of the calibration set."""
    centred: bool
    """Whether a refit has an intercept to set, so that the inputs' mean costs nothing."""

    def patches(self, at: Tensor) -> Tensor:
        """(groups, rows, taps, inputs), at these rows of the output."""
        return self.layer.patches(self.inputs, self.weight, self.gradient.shape, at)


Observer = Callable[[Observation], None]


def observe_layers(
    model: Model,
    observers: Iterable[tuple[WeightedLayer, Observer]],
    calibration: Calibration,
    generator: torch.Generator,
    progress: Callable[[float], None],
) -> None:
    """Call each layer's observer once a batch. One that no gradient reaches is never called."""

    def hook(layer: WeightedLayer, observe: Observer, env: Interpreter, node: Node) -> Tensor:
        output = env.call(node)
        if not output.requires_grad:
            output = output.requires_grad_().clone()
        inputs, weight = env[layer.source].detach(), env[layer.weight].detach()
        real = real_positions(
            env.mask, output.shape, model.shapes[Value(node.name)].shape, layer.channel_axis
        )
        share, centred = env.batch / len(calibration), bool(intercept_of(model.graph, layer))

        def backward(gradient: Tensor) -> None:
            rows = None if real is None else layer.rows(real)[:, 0]
            gradient = gradient if real is None else gradient * real
            observe(Observation(layer, inputs, weight, gradient, rows, share, centred))

        output.register_hook(backward)
        return output

    hooks = {layer.node.name: partial(hook, layer, observe) for layer, observe in observers}
    tensors = calibration.tensors(model)
    for batch in calibration.batches(progress) if hooks else ():
        with torch.enable_grad(), full_precision():
            fisher_probe(model, tensors, batch, hooks, generator).backward()
