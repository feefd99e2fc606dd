"""What a model's last operators say about the meaning of its main output."""

from collections.abc import Iterator
from typing import Literal

from secateur.model.graph import Node, main_output
from secateur.model.module import SHAPE_BATCH, Model

_PASSING = (
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "clone",
    "dropout",
    "to",
    "index_select",
)
_LAYERS = ("linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv3d")
_FEWEST_FEATURES = 128
_IMAGENET_CLASSES = (1000, 1001)


def vector_width(model: Model) -> int | None:
    """The width of an output that is one vector for each sample, whatever its axes of length 1."""
    shape = model.output_shape
    return (
        shape[1:].numel()
        if shape[:1] == (SHAPE_BATCH,) and sum(n > 1 for n in shape[1:]) < 2
        else None
    )


def is_map(model: Model) -> bool:
    """Whether it takes an image and gives (N, C, h, w)."""
    shape = model.output_shape
    return len(shape) == 4 and shape[0] == SHAPE_BATCH and len(model.card.input_size) == 3


def looks_like_its_input(model: Model) -> bool:
    """Whether a map is larger than its image, or has that image's size and channels."""
    (channels, *sides), (own, *size) = model.card.input_size, model.output_shape[1:]
    scores = model.card.classes or final_activation(model) == "softmax"
    return not scores and own <= 4 and (size[0] > sides[0] or (size == sides and own == channels))


def final_activation(model: Model) -> Literal["softmax", "sigmoid"] | None:
    """Log-probabilities need no undoing, since they are logits too."""
    kinds = (node.kind for node in _trail(model) if not node.kind.startswith("upsample"))
    match next(kinds, None), next(kinds, None):
        case ("softmax", _) | ("exp", "log_softmax"):
            return "softmax"
        case "sigmoid", _:
            return "sigmoid"
    return None


def returns_features(model: Model) -> bool:
    """Whether a wide vector comes from a pool or a norm, as a backbone's does, and not a head."""
    width, last = vector_width(model) or 0, next(_trail(model), None)
    if width < _FEWEST_FEATURES or width in _IMAGENET_CLASSES or last is None:
        return False
    named = len(model.card.classes or ()) == width
    return not named and last.kind not in (
        *_LAYERS,
        "softmax",
        "log_softmax",
        "sigmoid",
        "add",
        "mul",
    )


def _trail(model: Model) -> Iterator[Node]:
    """The nodes before the main output, last first, without those that only move values."""
    graph, value = model.graph, main_output(model.graph.output)
    while graph.is_activation(value) and (node := graph.by_name.get(value.name)):
        if node.kind not in _PASSING:
            yield node
        value = node.operand
