"""`masked.pt`: a pruned model's weights for its original class, with zeros for what was cut."""

from pathlib import Path

import torch
from torch import Tensor

from secateur.model.module import Model
from secateur.model.origin import widen
from secateur.model.validation import check_activations
from secateur.spec.errors import ExportError, InvalidModelError

INEXACT = "zeros in the original layers cannot express this model; use the .pt2 or the .onnx"


def original_layout(model: Model) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The `state_dict` in its original shapes, and the constants that the class makes itself."""
    origin, tensors = model.origin, model.tensors()
    if origin is None or not origin.graph.roles.keys() <= tensors.keys():
        raise ExportError(INEXACT)
    state: dict[str, Tensor] = {}
    constants: dict[str, Tensor] = {}
    for name, role in origin.graph.roles.items():
        wide = widen(tensors[name], origin.kept.get(name, {}), _neutral(name))
        (constants if role == "constant" else state)[name] = wide.clone()
    state |= {alias: state[name] for alias, name in origin.graph.aliases.items() if name in state}
    state |= {name: torch.full(shape, _neutral(name)) for name, shape in origin.dropped.items()}
    return state, constants


def read_masked(path: Path, constants: dict[str, Tensor], model: Model) -> Model:
    """The file's weights in the graph that was first captured, which stands for the class."""
    assert model.origin is not None
    graph = model.origin.graph
    tensors = torch.load(path, weights_only=True) | constants
    try:
        original = Model(graph, {name: tensors[name] for name in graph.roles}, model.card)
    except InvalidModelError as error:  # some layer has changed in another way than by a cut
        raise ExportError(INEXACT) from error
    check_activations(graph, original.shapes)
    return original


def _neutral(name: str) -> float:
    """A variance of zero would have the class divide by zero wherever it has no epsilon."""
    return 1.0 if name.endswith("running_var") else 0.0
