"""Counting multiply-accumulates and parameters.

Convolutions, matrix products, attention and recurrent layers are counted. Element-wise work is not.
"""

from math import prod

from secateur.model.execution import Interpreter
from secateur.model.graph import Node, Stored, Value
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import SHAPE_BATCH, Model

PRODUCTS = {
    "linear": ("input", "weight"),
    "matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
"""Matrix products, with the names of their two factors."""

RECURRENT = tuple(
    kind + form for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")
)


def count_params(model: Model) -> int:
    """Shared parameters count once."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_macs(model: Model) -> int:
    """For one input."""
    return sum(node_macs(model).values())


def node_macs(model: Model) -> dict[str, int]:
    """The MACs of each node that has any. Work on weights alone is free: runtimes fold it."""
    graph = model.graph
    counts = {n.name: _macs(n, model.shapes) for n in graph.nodes if n.name in graph.activations}
    return {name: macs // SHAPE_BATCH for name, macs in counts.items() if macs}


def einsum_subscripts(node: Node, shapes: Interpreter) -> tuple[list[list[str]], list[str]]:
    """A letter for each axis of each operand and of the result. An ellipsis becomes digits."""
    inputs, arrow, output = node["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." * ("..." in inputs) + "".join(once)

    def spell(term: str, rank: int) -> list[str]:
        head, _, tail = term.partition("...")
        return [*head, *map(str, range(rank - len(head) - len(tail), 0, -1)), *tail]

    ranks = [operand.ndim for operand in shapes[node["tensors"]]]
    operands = [spell(term, rank) for term, rank in zip(inputs.split(","), ranks, strict=True)]
    return operands, spell(output, shapes[Value(node.name)].ndim)


def recurrent_tensors(node: Node) -> list[Value | Stored]:
    """The weights and biases. For each layer and direction, the input's weight comes first."""
    names = ("w_ih", "w_hh", "b_ih", "b_hh")
    return node.args.get("params") or [node[name] for name in names if node[name] is not None]


def _macs(node: Node, shapes: Interpreter) -> int:
    result = shapes[Value(node.name)]
    if node.kind in CONVOLUTIONS:
        anchors = shapes[node.operand] if "transpose" in node.kind else result
        return anchors.numel() * prod(shapes[node["weight"]].shape[1:])
    if node.kind in PRODUCTS:
        return result.numel() * shapes[node[PRODUCTS[node.kind][0]]].shape[-1]
    if node.kind in RECURRENT:  # each step uses each matrix once
        matrices = (w for w in shapes[recurrent_tensors(node)] if w.ndim == 2)
        return prod(shapes[node.operand].shape[:-1]) * sum(w.numel() for w in matrices)
    if node.kind == "bilinear":
        return result.numel() * prod(shapes[node["weight"]].shape[1:])
    if node.kind == "tensordot":
        return result.numel() * prod(shapes[node.operand].shape[d] for d in node["dims_self"])
    if node.kind == "mv":
        return shapes[node.operand].numel()
    if node.kind == "scaled_dot_product_attention":
        return (shapes[node["query"]].numel() + result.numel()) * shapes[node["key"]].shape[-2]
    if node.kind == "einsum" and len(node["tensors"]) > 1:
        sizes: dict[str, int] = {}
        operands, output = einsum_subscripts(node, shapes)
        for letters, operand in zip(operands, shapes[node["tensors"]], strict=True):
            for letter, size in zip(letters, operand.shape, strict=True):
                sizes[letter] = max(size, sizes.get(letter, 1))
        return prod(sizes.values()) if len(sizes) > len(output) else 0
    return 0
