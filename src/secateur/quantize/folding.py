"""Giving each convolution, product and table plain stored weights, as a runtime would."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.model import operators
from secateur.model.editing import GraphEditor, ancestors, evaluate_constant
from secateur.model.graph import Graph, Node, Size, Stored, Value, leaves
from secateur.model.module import Model

# No runtime on a CPU has an integer kernel for a transposed convolution.
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_ARITHMETIC = ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor")
_OPERANDS = {
    **dict.fromkeys([*_CONVOLUTIONS, "linear"], ("input", "weight", "bias")),
    "matmul": ("self", "other", ""),
    "mm": ("self", "mat2", ""),
    "addmm": ("mat1", "mat2", "self"),
    "embedding": ("indices", "weight", ""),
}


@dataclass(frozen=True)
class WeightedCall:
    """One call of a convolution, a linear or an embedding, whose weight has outputs first."""

    name: str
    """As a user knows it. A module that is called twice gives two layers of one name."""
    node: str
    kind: str
    weight: str
    bias: str | None
    """None where the weight is shared, and so can be fitted to no one call."""

    @property
    def convolves(self) -> bool:
        return self.kind in _CONVOLUTIONS

    @property
    def multiplies(self) -> bool:
        return self.kind != "embedding"

    @property
    def channel_axis(self) -> int:
        return 1 if self.convolves else -1


def fold(model: Model) -> tuple[Model, list[WeightedCall]]:
    """The same function, with computed weights stored and later scales and shifts folded in."""
    graph, editor = model.graph, GraphEditor(model)
    layers, folded = [], set()
    for node in graph.nodes:
        if node.name in folded:
            continue
        if not _is_layer(model, node):
            editor.append(editor.rewired(node))
            continue
        name, (source, weight, bias) = model.layer_of(node), _operands(node)
        direct = _OPERANDS[node.kind][1] == "weight"
        shared = direct and isinstance(weight, Stored) and not graph.is_private(weight)
        values = evaluate_constant(model, weight) if direct else evaluate_constant(model, weight).T
        new = editor.rewired(node)
        if not shared and node.kind == "embedding":
            new = new.with_args(weight=_put(editor, weight, values))
        elif not shared:
            offsets = evaluate_constant(model, bias) if bias else torch.zeros(len(values))
            for follower, gain, shift in _affines_after(model, node):
                values = values * gain.view(-1, *[1] * (values.ndim - 1))
                offsets = offsets * gain + shift
                editor.redirect(Value(follower.name), Value(node.name))
                folded.add(follower.name)
            stored = _put(editor, weight if direct else Value(weight.name), values)
            offset = _put(editor, bias or Value(f"{stored.name}_bias"), offsets)
            if not direct:
                arguments = operators.bind("linear.default", [editor.current(source), stored])
                new = Node(node.name, "linear.default", arguments, node.scope)
            new = new.with_args(weight=stored, bias=offset)
        editor.append(new)
        own_bias = None if shared or node.kind == "embedding" else new["bias"].name
        layers.append(WeightedCall(name, node.name, new.kind, new["weight"].name, own_bias))
    result = editor.finish()
    return result, [layer for layer in layers if layer.node in result.graph.by_name]


def sole_reader(graph: Graph, name: str) -> Node | None:
    """The one node that reads a value, unless the model returns that value too."""
    users = graph.users[name]
    return users[0] if len(users) == 1 and Value(name) not in graph.outputs else None


def _operands(node: Node) -> tuple[Value, Value | Stored, Value | Stored | None]:
    source, weight, bias = _OPERANDS[node.kind]
    return node[source], node[weight], node.args.get(bias)


def _is_layer(model: Model, node: Node) -> bool:
    if (
        node.kind not in _OPERANDS
        or node.args.get("alpha", 1) != 1
        or node.args.get("beta", 1) != 1
    ):
        return False
    graph, shapes, (source, weight, bias) = model.graph, model.shapes, _operands(node)
    if not graph.is_activation(source) or not _are_fixed(graph, weight, bias):
        return False
    rank = shapes[source].ndim if node.kind in _CONVOLUTIONS else 2
    outputs = shapes[Value(node.name)].shape[1 if node.kind in _CONVOLUTIONS else -1 :][:1]
    return (
        shapes[weight].ndim == rank
        and shapes[weight].dtype == torch.float32
        and (bias is None or shapes[bias].shape == outputs)
    )


def _are_fixed(graph: Graph, *refs: Value | Stored | None) -> bool:
    """Whether they depend on no input, nor on the size of one."""
    computed = [ref for ref in refs if isinstance(ref, Value)]
    if any(map(graph.is_activation, computed)):
        return False
    arguments = [node.args for node in ancestors(graph, computed)] if computed else []
    return not any(isinstance(leaf, Size) for leaf in leaves(arguments))


def _affines_after(model: Model, layer: Node) -> Iterator[tuple[Node, Tensor, Tensor]]:
    """The chain of nodes that only scale and shift a layer's channels, with each gain and shift.

    That is a batch norm, or one written out as arithmetic, as detectors' frozen norms are.
    """
    shape, value = model.shapes[Value(layer.name)].shape, Value(layer.name)
    axis = 1 if layer.kind in _CONVOLUTIONS else len(shape) - 1
    while node := sole_reader(model.graph, value.name):
        if node.kind == "batch_norm":
            affine = _of_norm(model, node) if axis == 1 else None
        else:
            affine = _of_arithmetic(model, node, value, axis)
        if affine is None or not all(each.isfinite().all() for each in affine):
            return
        yield node, *affine
        value = Value(node.name)


def _of_norm(model: Model, norm: Node) -> tuple[Tensor, Tensor] | None:
    if norm["training"] or not _are_fixed(model.graph, *norm.operands[1:]):
        return None

    def read(name: str, default: float = 0) -> Tensor:
        return evaluate_constant(model, norm[name]) if norm[name] else torch.tensor(default)

    gain = read("weight", 1) / (read("running_var") + norm["eps"]).sqrt()
    return gain, read("bias") - read("running_mean") * gain


def _of_arithmetic(
    model: Model, node: Node, value: Value, axis: int
) -> tuple[Tensor, Tensor] | None:
    if node.op not in _ARITHMETIC or node.args.get("alpha", 1) != 1:
        return None
    ours, other = node["self"], node["other"]
    if node.kind in ("add", "mul") and other == value:
        ours, other = other, ours
    if isinstance(other, Value | Stored) and _are_fixed(model.graph, other):
        other = evaluate_constant(model, other)
    if ours != value or not isinstance(other, Tensor | float | int):
        return None
    source, result = model.shapes[value], model.shapes[Value(node.name)]
    sizes = torch.as_tensor(other).shape
    by_channel = all(n == 1 or i == axis for i, n in enumerate(sizes, source.ndim - len(sizes)))
    if not by_channel or (result.shape, result.dtype) != (source.shape, source.dtype):
        return None
    constant = torch.as_tensor(other, dtype=source.dtype).flatten()
    if node.kind in ("add", "sub"):
        return torch.ones(1), constant if node.kind == "add" else -constant
    return constant if node.kind == "mul" else 1 / constant, torch.zeros(1)


def _put(editor: GraphEditor, old: Value | Stored, tensor: Tensor) -> Stored:
    """Store a tensor under the name of the one that it replaces, if nothing else reads that."""
    if editor.model.graph.is_private(old):
        editor.tensors[old.name] = tensor.contiguous()
        return old
    return editor.store(old.name, tensor, "parameter")
