"""Temperature scaling (Guo et al., 2017), toward another model's outputs."""

import numpy as np

from secateur.evaluation.probe import Outputs, Probe
from secateur.model.graph import Stored, map_leaves
from secateur.model.module import Model

_GAINS = 2 ** np.linspace(-1.5, 1, 41)
_LEAST_GAIN = 0.97  # of the divergence; a smaller change is noise


def fit_temperature(model: Model, reference: Model, probe: Probe) -> Model:
    """The model with its last linear scaled to match `reference`. It shares its other tensors.

    Fewer pixels or tokens pool to features of another size. That changes no answer, but it does
    change the model's confidence, and with it any divergence that a search goes by.
    """
    graph = model.graph
    head = graph.by_name.get(graph.outputs[0].name)
    if len(graph.outputs) > 1 or head is None or head.kind != "linear":
        return model
    scaled = [ref for ref in (head["weight"], head["bias"]) if ref is not None]
    if not all(map(graph.is_private, scaled)):
        return model
    ours, theirs = probe.outputs(model), probe.reference(reference)

    def divergence(gain: float) -> float:
        times: Outputs = map_leaves(lambda x: None if x is None else x * gain, ours)
        return probe.divergence(times, theirs)

    gain = float(min(_GAINS, key=divergence))
    if not divergence(gain) < _LEAST_GAIN * divergence(1):
        return model
    tensors = {n: t * gain if Stored(n) in scaled else t for n, t in model.tensors().items()}
    return Model(graph, tensors, model.card, model.masks, model.origin)
