"""Finding a model's scores where it returns a decision first, or has its channels last.

Tasks read float scores from the main output, with the classes on axis 1. So a job works on
`with_scores(model)`, which returns them there too, and delivers `as_returned` of its result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from secateur.model import operators
from secateur.model.graph import Graph, Node, Value, main_output
from secateur.model.module import Model

RETURNED = "secateur_returned"
"""The key under which `with_scores` keeps the model's own outputs."""

MOVES = ("reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "_to_copy")
"""Operators that change neither values nor their order."""
LAYERS = ("linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv3d")

_CHANNELS_FIRST = "secateur_channels_first"
_ON_CHANNELS = ("conv", "upsample", "pixel_shuffle")
_COMPARISONS = ("gt", "ge", "lt", "le")
_MOST_COLOURS = 4


@dataclass(frozen=True)
class Readout:
    """Where the main output's scores are, and what the model does with them."""

    scores: Value
    channels_last: bool = False
    decision: Literal["argmax", "threshold", "other"] | None = None
    """What the main output makes of them. An argmin, or a threshold of 0.3, is `other`."""


def find_readout(model: Model) -> Readout:
    graph, main = model.graph, main_output(model.graph.output)
    if model.card.detections or _has_scores(graph):
        return Readout(main)
    relabelled = False
    for value, node in _chain(model, main):
        if node.kind in LAYERS:
            break
        if _decides(model, value, node):
            return _behind(model, node, relabelled=relabelled)
        if len({ref for ref in node.operands if graph.is_activation(ref)}) > 1:
            break
        relabelled = relabelled or node.kind not in MOVES
    if not model.shapes[main].is_floating_point():
        return Readout(main, decision="other")
    return Readout(main, channels_last=_has_channels_last(model, main))


def with_scores(model: Model) -> Model:
    """The model with its scores as its main output: itself, or else a twin on the same weights."""
    readout = find_readout(model)
    if readout.scores == main_output(model.graph.output) and not readout.channels_last:
        return model

    def expose(graph: Graph) -> Graph:
        scores, nodes = readout.scores, graph.nodes
        if readout.channels_last:
            arguments = operators.bind("permute.default", [scores, [0, 3, 1, 2]])
            nodes += (Node(_CHANNELS_FIRST, "permute.default", arguments),)
            scores = Value(_CHANNELS_FIRST)
        return replace(graph, nodes=nodes, output={"logits": scores, RETURNED: graph.output})

    return _rewired(model, expose, readout.scores.name)


def as_returned(model: Model) -> Model:
    """The inverse of `with_scores`, whatever has been cut since."""

    def conceal(graph: Graph) -> Graph:
        nodes = tuple(node for node in graph.nodes if node.name != _CHANNELS_FIRST)
        return replace(graph, nodes=nodes, output=returned(graph.output))

    return _rewired(model, conceal) if _has_scores(model.graph) else model


def returned(output: Any) -> Any:
    """Of an output of `with_scores`, what the model itself returns. Any other is given back."""
    return output.get(RETURNED, output) if isinstance(output, dict) else output


def _has_scores(graph: Graph) -> bool:
    return returned(graph.output) is not graph.output


def _rewired(model: Model, edit: Callable[[Graph], Graph], needed: str | None = None) -> Model:
    """The model with its graphs edited. A quantised form without the node `needed` is dropped."""
    twin = Model(edit(model.graph), model.tensors(), model.card, model.masks, model.origin)
    form = model.quantization
    if form and form.graph and (needed is None or needed in form.graph.users):
        twin.quantization = replace(form, graph=edit(form.graph), file=None)
    return twin


def _chain(model: Model, value: Value) -> Iterator[tuple[Value, Node]]:
    """From a value back towards the inputs, each time through the largest operand."""
    graph = model.graph
    while graph.is_activation(value) and (node := graph.by_name.get(value.name)):
        yield value, node
        sources = [ref for ref in node.operands if isinstance(ref, Value)]
        value = max(sources, key=lambda ref: (graph.is_activation(ref), model.shapes[ref].numel()))


def _decides(model: Model, value: Value, node: Node) -> bool:
    indices = node.kind in ("max", "min", "topk", "sort") and value.item == 1
    return (
        (indices or node.kind in ("argmax", "argmin", "argsort", "round", *_COMPARISONS))
        and model.graph.is_activation(node.operand)
        and model.shapes[node.operand].is_floating_point()
    )


def _behind(model: Model, node: Node, *, relabelled: bool) -> Readout:
    """The scores that a node decides from, or a later output that stands for them."""
    scores, shape = node.operand, model.shapes[node.operand].shape
    decision: Literal["argmax", "threshold", "other"] = "other"
    if node.kind in _COMPARISONS:
        last = _has_channels_last(model, scores)
        maker = next((n.kind for _, n in _chain(model, scores) if n.kind not in MOVES), None)
        even = node.kind in ("gt", "ge") and node["other"] == (0.5 if maker == "sigmoid" else 0)
        if even and (len(shape) != 4 or shape[3 if last else 1] == 1):
            decision = "threshold"
    else:
        axis = None if node.args.get("dim") is None else node["dim"] % len(shape)
        last = len(shape) == 4 and axis == 3
        if (node.kind in ("argmax", "max") or node.args.get("largest")) and (axis == 1 or last):
            decision = "argmax"
    for output in model.graph.outputs[1:]:
        if model.shapes[output].is_floating_point() and model.shapes[output].shape == shape:
            return Readout(output, last, decision)
    return Readout(scores, last, "other" if relabelled else decision)


def _has_channels_last(model: Model, scores: Value) -> bool:
    """By the last operator that works along channels, and the permutations since."""
    shape = model.shapes[scores].shape
    if len(shape) != 4 or not model.card.takes_images:
        return False
    places = [0, 1, 2, 3]  # for each axis of the value at hand, its place in `scores`
    for value, node in _chain(model, scores):
        if list(model.shapes[value].shape) != [shape[place] for place in places]:
            if node.kind in ("permute", "transpose", *LAYERS):
                break
        elif node.kind.startswith(_ON_CHANNELS):
            return places[1] == 3
        elif node.kind in ("softmax", "log_softmax", "linear"):
            return places[node.args.get("dim", -1)] == 3
        elif node.kind == "permute":
            order = [axis % 4 for axis in node["dims"]]
            places = [places[order.index(axis)] for axis in range(4)]
        elif node.kind == "transpose":
            one, other = node["dim0"], node["dim1"]
            places[one], places[other] = places[other], places[one]
    return shape[3] <= _MOST_COLOURS < min(shape[1:3])
