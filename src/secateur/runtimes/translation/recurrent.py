"""Rules for LSTMs, GRUs and plain RNNs: one ONNX node for each layer of a stack."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from secateur.model.graph import Node, leaves
from secateur.runtimes.translation.writer import Rule, Writer, require


def _stack(op: str, gates: list[int], out: Writer, node: Node, **attributes: Any) -> list[str]:
    """`gates` has torch's place for each gate, in ONNX's order."""
    directions, layers = 1 + node["bidirectional"], node["num_layers"]
    each = 4 if node["has_biases"] else 2  # tensors for one direction of one layer
    require(node.op.endswith(".input") and len(node["params"]) == each * directions * layers)
    require(not any(map(out.model.graph.is_activation, node["params"])))
    tensors = [out.fixed[ref].unflatten(0, (len(gates), -1))[gates] for ref in node["params"]]
    hidden = tensors[0].shape[1]
    if "activations" in attributes:
        attributes["activations"] = attributes["activations"] * directions
    attributes |= {"hidden_size": hidden, "direction": ["forward", "bidirectional"][directions - 1]}

    def stacked(layer: int, place: int) -> Tensor:
        """(directions, gates * hidden, ...)"""
        own = tensors[layer * directions * each + place :: each][:directions]
        return torch.stack(own).flatten(1, 2)

    states = [*leaves(node["hx"])]
    x = out.emit("Transpose", node.operand, perm=[1, 0, 2]) if node["batch_first"] else node.operand
    finals: list[list[str]] = [[] for _ in states]
    for layer in range(layers):
        bounds = [layer * directions], [(layer + 1) * directions]
        initial = [out.emit("Slice", state, *bounds, [0]) for state in states]
        biases = torch.cat([stacked(layer, 2), stacked(layer, 3)], 1) if each == 4 else None
        y = out.emit(
            op, x, stacked(layer, 0), stacked(layer, 1), biases, None, *initial, **attributes
        )
        for place, final in enumerate(finals):
            final.append(f"{y}_state{place}")
            out.nodes[-1].output.append(final[-1])
        # (steps, directions, batch, hidden) -> (steps, batch, directions * hidden)
        x = out.emit(
            "Reshape", out.emit("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, directions * hidden]
        )
    x = out.emit("Transpose", x, perm=[1, 0, 2]) if node["batch_first"] else x
    return [x, *(out.emit("Concat", *final, axis=0) for final in finals)]


RULES: dict[str, Rule] = {
    "lstm": partial(_stack, "LSTM", [0, 3, 1, 2]),
    "gru": partial(_stack, "GRU", [1, 0, 2], linear_before_reset=1),
    "rnn_tanh": partial(_stack, "RNN", [0], activations=["Tanh"]),
    "rnn_relu": partial(_stack, "RNN", [0], activations=["Relu"]),
}
