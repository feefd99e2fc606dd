"""What a model's last operators say about the meaning of its main output."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from secateur.model.execution import Interpreter
from secateur.model.graph import Node, Value, main_output
from secateur.model.inputs import examples
from secateur.model.module import SHAPE_BATCH, Model
from secateur.model.readout import LAYERS, MOVES

_PASSING = (*MOVES, "dropout", "index_select", "permute")
_SATURATING = 30.0  # a logit that any sigmoid takes to its limit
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
    return len(shape) == 4 and shape[0] == SHAPE_BATCH and model.card.takes_images


def looks_like_its_input(model: Model) -> bool:
    """Whether a map is larger than its image, or has that image's size and channels."""
    (channels, *sides), (own, *size) = model.card.input_size, model.output_shape[1:]
    if sides[1] <= 4 < channels:  # it takes its channels last
        channels, sides = sides[1], [channels, sides[0]]
    scores = model.card.classes or final_activation(model) == "softmax"
    return not scores and own <= 4 and (size[0] > sides[0] or (size == sides and own == channels))


def final_activation(model: Model) -> Literal["softmax", "sigmoid"] | None:
    """By its name, or else by what it computes. Log-probabilities are logits too, and have none."""
    kinds = (node.kind for node in _trail(model) if not node.kind.startswith("upsample"))
    if (last := next(kinds, None)) in ("softmax", "sigmoid"):
        return "softmax" if last == "softmax" else "sigmoid"
    if last is None or last in LAYERS or not (vector_width(model) or is_map(model)):
        return None
    high, low = (_after_last_layers(model, mean) for mean in (_SATURATING, -_SATURATING))
    both = torch.cat([high, low])
    if not ((both >= 0) & (both <= 1)).all():
        return None
    sums = both.sum(1) if vector_width(model) is None else both.reshape(len(both), -1).sum(1)
    if ((sums - 1).abs() < 1e-3).all() and sums.numel() < both.numel():
        return "softmax"
    return "sigmoid" if (high - low).abs().median() > 0.5 else None


def returns_features(model: Model) -> bool:
    """Whether a wide vector comes from a pool or a norm, as a backbone's does, and not a head."""
    width, last = vector_width(model) or 0, next(_trail(model), None)
    if width < _FEWEST_FEATURES or width in _IMAGENET_CLASSES or last is None:
        return False
    named = len(model.card.classes or ()) == width
    scores = last.kind in (*LAYERS, "log_softmax", "add", "sub", "mul") or final_activation(model)
    return not (named or scores)


@torch.no_grad()
def _after_last_layers(model: Model, mean: float) -> Tensor:
    """The main output if the last layers gave values around `mean`. No layer is run.

    Real logits would not do: they can all lie between 0 and 1 with no sigmoid to hold them there.
    """
    graph, main = model.graph, main_output(model.graph.output)
    needed, tail = {main.name}, []
    for node in reversed(graph.nodes):
        if node.name in needed:
            tail.append(node)
            needed.update(() if _is_layer(node) else node.sources)
    generator = torch.Generator().manual_seed(0)
    inputs = examples(model.card, SHAPE_BATCH)
    env = Interpreter.start(graph, inputs, lambda name: model.tensor(name).cpu())
    try:
        for node in reversed(tail):
            if _is_layer(node):
                like = model.shapes[Value(node.name)]
                noise = torch.randn(like.shape, generator=generator, dtype=like.dtype)
                env.values[node.name] = mean + noise
            else:
                env.values[node.name] = env.call(node)
    except (RuntimeError, IndexError):  # such values are out of range for it, so it is neither
        return torch.tensor([torch.nan])
    return env[main].float()


def _is_layer(node: Node) -> bool:
    return node.kind in LAYERS or node.kind.startswith("conv")


def _trail(model: Model) -> Iterator[Node]:
    """The nodes before the main output, last first, without those that only move values."""
    graph, value = model.graph, main_output(model.graph.output)
    while graph.is_activation(value) and (node := graph.by_name.get(value.name)):
        if node.kind not in _PASSING:
            yield node
        value = node.operand
