"""Finding a vision transformer's stack of attentions in its graph."""

from dataclasses import dataclass
from math import prod

from secateur.model.editing import ancestors, hides_nothing
from secateur.model.graph import Node, Value
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import SHAPE_BATCH, Model
from secateur.prune.blocks import find_blocks
from secateur.prune.resizing import InapplicableError

_FUSED = "scaled_dot_product_attention"
_TOKENWISE = (
    *("linear", "layer_norm", "rms_norm", "gelu", "silu", "relu", "sigmoid", "add", "mul"),
    *("dropout", "slice", "clone", "contiguous", "to"),
)


@dataclass(frozen=True)
class Attention:
    """One layer's self-attention over all the tokens."""

    node: Node
    """The fused call, or the softmax of one that is written out."""
    keys: Value
    """(batch, heads, tokens, width); the last two swapped where the attention is written out."""
    join: Node
    """The sum that adds its result to the tokens, (batch, tokens, channels)."""

    @property
    def fused(self) -> bool:
        return self.node.kind == _FUSED


@dataclass(frozen=True)
class Encoder:
    """A stack of attentions over one sequence of patches."""

    attentions: list[Attention]
    patches: int
    prefix: int
    """The class and register tokens, which come first and are never merged."""
    end: Node
    """The last sum of the stack."""
    prefix_only: bool
    """Whether the patches have no effect on the outputs once the last attention has run."""


def find_encoder(model: Model) -> Encoder:
    """Raises InapplicableError unless the model is a plain vision transformer."""
    shapes, blocks = model.shapes, find_blocks(model)
    attentions = [
        attention
        for block in blocks
        for node in block.nodes
        if (attention := _attention(model, node, block.join))
    ]
    if model.card.dims or not any(shapes[Value(name)].ndim == 4 for name in model.graph.inputs):
        raise InapplicableError("the model takes no image of a fixed size")
    lengths = {shapes[Value(attention.join.name)].shape[1] for attention in attentions}
    if len(lengths) != 1:
        raise InapplicableError("the model has no stack of attentions over all of its patches")
    tokens, first = lengths.pop(), Value(attentions[0].node.name)
    stem = [n for n in ancestors(model.graph, [first]) if n.kind in CONVOLUTIONS]
    patches = prod(shapes[Value(stem[-1].name)].shape[2:]) if stem else tokens - 1
    patches = patches if patches <= tokens else tokens - 1
    stream = shapes[Value(attentions[-1].join.name)].shape
    end = [block.join for block in blocks if shapes[block.shortcut].shape == stream][-1]
    prefix_only = _reads_only_prefix(model, attentions[-1].join, tokens - patches)
    return Encoder(attentions, patches, tokens - patches, end, prefix_only)


def _attention(model: Model, node: Node, join: Node) -> Attention | None:
    """Where `node` attends from each of the sum's tokens to all of them, with nothing masked."""
    graph, shapes = model.graph, model.shapes
    if node.kind == _FUSED and not node["is_causal"] and hides_nothing(model, node["attn_mask"]):
        keys, length = node["key"], shapes[node["key"]].shape[-2]
    elif node.kind == "softmax":
        scores = graph.by_name[node.operand.name]
        while scores.kind in ("mul", "div", "to") or (
            scores.kind == "add" and hides_nothing(model, scores["other"])
        ):
            scores = graph.by_name[scores.operands[0].name]
        if scores.kind not in ("matmul", "bmm"):
            return None
        keys, length = scores.operands[1], shapes[scores.operands[1]].shape[-1]
    else:
        return None
    tokens = shapes[Value(join.name)].shape
    plain = len(tokens) == 3 and tokens[:2] == (shapes[keys].shape[0], length)
    return Attention(node, keys, join) if plain and tokens[0] == SHAPE_BATCH else None


def _reads_only_prefix(model: Model, tokens: Node, prefix: int) -> bool:
    graph, sequences = model.graph, {tokens.name}
    for node in graph.nodes:
        if sequences.isdisjoint(node.sources):
            continue
        if node.kind in ("select", "slice") and node["dim"] == 1:
            end = node["index"] + 1 if node.kind == "select" else node["end"] or 0
            if not 0 < end <= prefix:
                return False
        elif node.kind in _TOKENWISE:
            sequences.add(node.name)
        else:
            return False
    return sequences.isdisjoint(output.name for output in graph.outputs)
