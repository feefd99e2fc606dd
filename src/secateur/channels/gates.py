"""Switching channels off without cutting them."""

from functools import partial

import torch
from torch import Tensor

from secateur.channels.analysis import Channels
from secateur.channels.columns import mixing_readers
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Hook, Interpreter
from secateur.model.graph import Node


def gate_hooks(channels: Channels, gates: Tensor) -> dict[str, Hook]:
    """Hooks that scale what each layer reads, by one gate for each unit."""

    def call(layer: WeightedLayer, env: Interpreter, node: Node) -> Tensor:
        source = env[layer.source]
        gate = gates[torch.from_numpy(channels.unit[layer.inputs])]
        gated = source * gate.view(-1, *[1] * (source.ndim - 2 if layer.convolves else 0))
        return env.call(node.with_args(**{layer.source_argument: gated}))

    return {layer.node.name: partial(call, layer) for layer in mixing_readers(channels)}
