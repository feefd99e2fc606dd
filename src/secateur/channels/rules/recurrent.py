"""The channel rule for LSTMs, GRUs, plain RNNs and their cells."""

import numpy as np

from secateur.channels.rules.elementwise import family, opaque
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.cost.macs import RECURRENT, recurrent_tensors
from secateur.model.graph import Node, Stored, leaves


def recurrent(t: Tracer, node: Node) -> Axes | list[Axes]:
    """A hidden unit is a row in each gate, and a column of the recurrence, in both directions.

    Units are scored by the layers that read them, and a recurrent layer is not one of those. So
    its inputs stay whole, and with them any layer below the top of a stack.
    """
    tensors, states = recurrent_tensors(node), [t.axes(state) for state in leaves(node["hx"])]
    directions = 1 + node.args.get("bidirectional", False)
    matrices = [t.axes(ref) for ref in tensors if len(t.shape(ref)) == 2]
    if len(matrices) != 2 * directions or not all(isinstance(ref, Stored) for ref in tensors):
        return opaque(t, node, "is stacked, projects its state or computes its weights")

    *positions, inputs = t.axes(node.operand)
    hidden = t.broadcast(*(state[-1:] for state in states))[0]
    reason = t.blame(node, "reads them")
    t.pin([*positions, inputs, *(axis for state in states for axis in state[:-1])], reason)
    for rows, *_ in map(t.axes, tensors):
        t.labels.tie(rows, np.tile(hidden, len(rows) // len(hidden)))
    for (_, read), (_, fed_back) in zip(matrices[::2], matrices[1::2], strict=True):
        t.pin([read], reason)
        t.labels.tie(fed_back, hidden)
    t.labels.mark_written(hidden)
    t.pooled.append(hidden)  # the other units read it, even where no later layer does
    t.work[node.name] = [hidden, hidden]

    if node.kind.endswith("_cell"):
        return states if len(states) > 1 else states[0]
    return [(*positions, np.tile(hidden, directions)), *states]


RULES: dict[str, Rule] = family(recurrent, " ".join(RECURRENT))
