"""Channel rules for the operators that cost MACs: convolution, matrix products and attention."""

import numpy as np

from secateur.channels.labels import Axis
from secateur.channels.rules.elementwise import family, opaque
from secateur.channels.rules.spatial import positions
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.channels.weighted_layers import WeightedLayer
from secateur.cost.macs import PRODUCTS, einsum_subscripts
from secateur.model.graph import Node
from secateur.model.layers import CONVOLUTIONS


def convolution(t: Tracer, node: Node) -> Axes | list[Axes]:
    batch, inputs, *space = t.axes(node.operand)
    rows, columns, *kernel = t.axes(node["weight"])
    if len(space) != len(kernel):
        return opaque(t, node)
    groups, transposed = node["groups"], "transpose" in node.kind
    t.pin(kernel, t.blame(node, "treats them as positions"))

    if 1 < groups == len(inputs):
        outputs = np.repeat(inputs, t.result_shape(node)[1] // groups)
        t.labels.tie(rows, inputs if transposed else outputs)
        t.pin([columns], t.blame(node, "is depthwise"))
        t.rewrites[node.name] = lambda kept: node.with_args(groups=kept(inputs))
        t.work[node.name] = [batch, inputs]
    else:
        if groups > 1:
            columns = _across_groups(t, node, columns)
            t.balances += [(rows, groups), (columns, groups)]
        read, outputs = (rows, columns) if transposed else (columns, rows)
        t.labels.tie(inputs, read)
        t.labels.mark_written(outputs)
        t.work[node.name] = [batch, inputs, outputs]

    t.tie_tensors(node, [outputs], "bias")
    axes = (batch, outputs, *positions(t, node, len(space)))
    t.readers.append(WeightedLayer(node, t.place(node), inputs, axes, transposed))
    return axes


def _across_groups(t: Tracer, node: Node, columns: Axis) -> Axis:
    """Labels for a grouped weight's second axis, repeated or made anew for each group."""
    weight = node["weight"]
    if not t.model.graph.is_private(weight):
        return np.tile(columns, node["groups"])
    # Nothing else sees this tensor, so each group may keep columns of its own choice.
    rows, _, *kernel = t.stored[weight.name]
    columns = t.labels.new(len(columns) * node["groups"])
    t.stored[weight.name] = (rows, columns, *kernel)
    return columns


def product(t: Tracer, node: Node) -> Axes | list[Axes]:
    source, other = (node[name] for name in PRODUCTS[node.kind])
    left, right = t.axes(source), t.axes(other)
    if len(right) < 2 or (len(left) < 2 < len(right)):
        return opaque(t, node)
    inner, outputs = (right[-1], right[-2]) if node.kind == "linear" else right[-2:]
    t.labels.tie(left[-1], inner)
    axes = (*t.broadcast(left[:-2], right[:-2]), *left[-2:-1], outputs)
    if len(right) == 2 and not t.model.graph.is_activation(other):
        transposed = node.kind != "linear"
        t.readers.append(WeightedLayer(node, t.place(node), inner, axes, transposed))
        t.labels.mark_written(outputs)
    else:
        t.pin([inner], t.blame(node, "sums over them"))
    t.work[node.name] = [*axes, inner]
    t.tie_tensors(node, axes, "bias", *(["self"] if "add" in node.kind else []))
    return axes


def einsum(t: Tracer, node: Node) -> Axes:
    operands, output = einsum_subscripts(node, t.model.shapes)
    named: dict[str, Axis] = {}
    for letters, operand in zip(operands, node["tensors"], strict=True):
        for letter, axis in zip(letters, t.axes(operand), strict=True):
            (named[letter],) = t.broadcast((named.get(letter, axis),), (axis,))
    summed = [axis for letter, axis in named.items() if letter not in output]
    t.pin(summed, t.blame(node, "sums over them"))
    t.work[node.name] = list(named.values())
    return tuple(named[letter] for letter in output)


def attention(t: Tracer, node: Node) -> Axes | list[Axes]:
    """Whole heads can be cut. The query and key width is pinned, so the softmax scale holds."""
    query, key, value = (t.axes(node[name]) for name in ("query", "key", "value"))
    if node["enable_gqa"] and len(key[-3]) != len(query[-3]):
        share = len(query[-3]) // len(key[-3])
        key, value = ((*a[:-3], np.repeat(a[-3], share), *a[-2:]) for a in (key, value))
    heads = t.broadcast(query[:-2], key[:-2], value[:-2])
    t.pin([*query[-2:], *key[-2:], value[-2]], t.blame(node, "sums over them"))
    t.tie_tensors(node, [*heads, query[-2], key[-2]], "attn_mask")
    t.work[node.name] = heads  # an upper bound where the values are narrowed too
    return (*heads, query[-2], value[-1])


RULES: dict[str, Rule] = {
    **family(convolution, " ".join(CONVOLUTIONS)),
    **family(product, " ".join(PRODUCTS)),
    "einsum": einsum,
    "scaled_dot_product_attention": attention,
}
