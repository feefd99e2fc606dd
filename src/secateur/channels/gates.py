"""Switching channels off without cutting them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from secateur.channels.analysis import Channels
from secateur.channels.columns import mixing_readers, recurrent_matrices
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Hook, Interpreter
from secateur.model.graph import Node, Stored, map_leaves


def gate_hooks(channels: Channels, gates: Tensor) -> dict[str, Hook]:
    """Hooks that scale what each layer reads, by one gate for each unit."""

    def call(layer: WeightedLayer, env: Interpreter, node: Node) -> Tensor:
        source = env[layer.source]
        gate = gates[torch.from_numpy(channels.unit[layer.inputs])]
        gated = source * gate.view(-1, *[1] * (source.ndim - 2 if layer.convolves else 0))
        return env.call(node.with_args(**{layer.source_argument: gated}))

    hooks = {layer.node.name: partial(call, layer) for layer in mixing_readers(channels)}
    return {**hooks, **recurrent_gate_hooks(channels, gates)}


def recurrent_gate_hooks(channels: Channels, gates: Tensor) -> dict[str, Hook]:
    """What a recurrent layer reads arises inside it, so its weights' columns are scaled instead."""
    matrices = recurrent_matrices(channels)
    units = {ref: channels.unit[channels.stored[ref.name][1]] for _, ref in matrices}

    def call(env: Interpreter, node: Node) -> Any:
        def gated(leaf: Any) -> Any:
            return (
                env[leaf] * gates[units[leaf]]
                if isinstance(leaf, Stored) and leaf in units
                else leaf
            )

        return env.call(node.with_args(**map_leaves(gated, dict(node.args))))

    return {node.name: call for node, _ in matrices}
