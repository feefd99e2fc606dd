"""`keep_classes`: cutting a model's head down to some of its classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.comparison import difference, outputs
from secateur.model.graph import Node, Stored, Value, main_output, map_leaves
from secateur.model.inputs import examples
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.model.readout import find_readout
from secateur.spec.base import suggest
from secateur.spec.classes import find_classes, imagenet
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card


def keep_classes(model: Model, names: Sequence[str]) -> Model:
    """The model with only these outputs, in this order."""
    if (readout := find_readout(model)).decision or readout.channels_last:
        raise InvalidRequestError(
            "keep_classes: the model returns a decision, or has its classes last, so its head "
            "cannot be cut; export it with plain scores"
        )
    classes, indices = _class_indices(model.card, names)
    card = model.card.model_copy(
        update={"classes": classes, "num_classes": len(classes), "class_offset": 0}
    )
    rows = torch.tensor(indices) + model.card.class_offset
    # An auxiliary head scores the same classes as the main one.
    shape = model.shapes[main_output(model.graph.output)].shape
    scores = [value for value in model.graph.outputs if model.shapes[value].shape == shape]

    inputs = examples(model.card, 2)
    expected = [
        tensor[:, rows] if value in scores else tensor
        for value, tensor in zip(model.graph.outputs, outputs(model, inputs), strict=True)
    ]
    with suppress(InvalidModelError):  # the shapes no longer fit together
        cut = _cut_rows(model, scores, rows, card)
        if not difference(expected, outputs(cut, inputs)):
            return cut
    return _select_outputs(model, scores, rows, card)


def _class_indices(card: Card, names: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """The model's own name and index for each of `names`."""
    classes = card.classes
    if classes is None and card.num_classes == card.class_offset + len(imagenet()):
        classes = tuple(imagenet().values())
    if classes is None:
        raise InvalidRequestError(
            "keep_classes: the model's classes have no names; give them all as `classes` too"
        )
    indices: list[int] = []
    for name, found in find_classes(names, classes).items():
        if not found:
            hint = suggest(name, (part.strip() for each in classes for part in each.split(",")))
            raise InvalidRequestError(f"keep_classes: the model has no class {name!r}; {hint}")
        if len(found) > 1:
            meanings = " or ".join(repr(classes[index]) for index in found[:5])
            raise InvalidRequestError(f"keep_classes: {name!r} may mean {meanings}; say which")
        if found[0] in indices:
            raise InvalidRequestError(
                f"keep_classes: {classes[found[0]]!r} is named twice; give each class once"
            )
        indices += found
    return tuple(classes[index] for index in indices), indices


def _cut_rows(model: Model, scores: list[Value], rows: Tensor, card: Card) -> Model:
    """The model with only these `rows` of its head, and of every tensor from there to `scores`."""
    width = model.card.num_classes
    wanted = {value.name for value in scores}
    axes: dict[str, int] = {}
    nodes = []
    for node in reversed(model.graph.nodes):
        if node.name in wanted:
            for ref in node.operands:
                if isinstance(ref, Stored) and width in (shape := model.shapes[ref].shape):
                    transposed = "conv_transpose" in node.kind and len(shape) > 1
                    axes[ref.name] = 1 if transposed else shape.index(width)
            if node.kind not in ("linear", *CONVOLUTIONS):
                wanted.update(node.sources)
            if node.kind == "reshape":
                node = node.with_args(shape=[len(rows) if n == width else n for n in node["shape"]])
        nodes.append(node)

    def narrowed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.index_select(axes[name], rows) if name in axes else tensor
            for name, tensor in tensors.items()
        }

    graph = replace(model.graph, nodes=tuple(reversed(nodes)))
    return Model(graph, narrowed(model.tensors()), card, narrowed(model.masks), model.origin)


def _select_outputs(model: Model, scores: list[Value], rows: Tensor, card: Card) -> Model:
    """The model with an `index_select` after its scores, for a head whose rows cannot be cut."""
    graph = model.graph
    key = f"kept_classes_{len(graph.nodes)}"
    picks = {
        value: Node(
            f"{key}_{index}",
            "index_select.default",
            operators.bind("index_select.default", [value, 1, Stored(key)]),
        )
        for index, value in enumerate(scores)
    }
    output = map_leaves(
        lambda leaf: Value(picks[leaf].name) if leaf in picks else leaf, graph.output
    )
    nodes, roles = (*graph.nodes, *picks.values()), {**graph.roles, key: "constant"}
    graph = replace(graph, nodes=nodes, output=output, roles=roles)
    return Model(graph, model.tensors() | {key: rows}, card, model.masks, model.origin)
