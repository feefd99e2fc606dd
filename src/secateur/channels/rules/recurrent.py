"""The channel rule for LSTMs, GRUs, plain RNNs and their cells."""

import numpy as np

from secateur.channels.rules.elementwise import family, opaque
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.cost.macs import RECURRENT, recurrent_tensors
from secateur.model.graph import Node, Stored, leaves


def recurrent(t: Tracer, node: Node) -> Axes | list[Axes]:
    """A hidden unit is a row in each gate, and a column of the recurrence and of the layer above.

    One tensor holds the state of every layer and direction, so they all lose the same indices.
    """
    tensors, states = recurrent_tensors(node), [t.axes(state) for state in leaves(node["hx"])]
    directions = 1 + node.args.get("bidirectional", False)
    matrices = [t.axes(ref) for ref in tensors if len(t.shape(ref)) == 2]
    plain = len(matrices) == 2 * directions * node.args.get("num_layers", 1)
    if not plain or not all(isinstance(ref, Stored) for ref in tensors):
        return opaque(t, node, "projects its state or computes its weights")

    *positions, inputs = t.axes(node.operand)
    hidden = t.broadcast(*(state[-1:] for state in states))[0]
    outputs = np.tile(hidden, directions)
    steps = [*positions, *(axis for state in states for axis in state[:-1])]
    t.pin(steps, t.blame(node, "runs along them"))
    for rows, *_ in map(t.axes, tensors):
        t.labels.tie(rows, np.tile(hidden, len(rows) // len(hidden)))
    pairs = zip(matrices[::2], matrices[1::2], strict=True)
    for place, ((_, read), (_, fed_back)) in enumerate(pairs):
        t.labels.tie(read, inputs if place < directions else outputs)
        t.labels.tie(fed_back, hidden)
    t.labels.mark_written(hidden)
    t.work[node.name] = [hidden, hidden]

    if node.kind.endswith("_cell"):
        return states if len(states) > 1 else states[0]
    return [(*positions, outputs), *states]


RULES: dict[str, Rule] = family(recurrent, " ".join(RECURRENT))
