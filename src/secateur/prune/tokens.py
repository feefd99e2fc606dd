"""Merging similar tokens in a vision transformer, a fixed number after each attention.

This is ToMe (Bolya et al., "Token Merging: Your ViT But Faster", 2023): bipartite matching by the
cosine of the keys, means weighted by size, and proportional attention. It departs from the paper in
three ways. A merge is a product with a matrix of zeros and ones, since runtimes do those faster
than they scatter. Tokens are copied back to their places after the last layer, so that whatever
reads them stays as it is. And where only the class token is read, the last layer keeps only that.
"""

from dataclasses import dataclass
from math import prod

import torch

from secateur.model.editing import ancestors, hides_nothing
from secateur.model.graph import Node, Value, batch_term
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import SHAPE_BATCH, Model
from secateur.prune.blocks import find_blocks
from secateur.prune.resizing import InapplicableError, Resizer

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


def merged_share(encoder: Encoder, count: int) -> float:
    """About the share of the work that is left, with an attention as a third of its layer."""
    patches, work = encoder.patches, 0.0
    for attention in encoder.attentions:
        work += (encoder.prefix + patches) / 3
        patches -= _mergeable(patches, count)
        if attention is encoder.attentions[-1] and encoder.prefix_only:
            patches = 0
        work += (encoder.prefix + patches) * 2 / 3
    return round(work / len(encoder.attentions) / (encoder.prefix + encoder.patches), 6)


def _mergeable(patches: int, count: int) -> int:
    """Every second patch is a source, and one source must stay."""
    return min(count, (patches - 1) // 2)


def merge_tokens(model: Model, encoder: Encoder, count: int) -> Model:
    """The model with `count` fewer tokens after each attention. It shares its tensors."""
    last, prefix_only = encoder.attentions[-1].join, encoder.prefix_only
    merger = _Merger(model, encoder, unmerges=not prefix_only)
    attentions = {attention.node.name for attention in encoder.attentions}
    joins = {attention.join.name: attention for attention in encoder.attentions}
    for node in model.graph.nodes:
        merger.follow(node, **(merger.in_proportion(node) if node.name in attentions else {}))
        tokens = Value(node.name)
        if node is last and prefix_only:
            merger.redirect(tokens, merger.call("slice.Tensor", tokens, 1, 0, encoder.prefix))
        elif node is encoder.end and not prefix_only:
            merger.redirect(tokens, merger.unmerged(tokens))
        elif node.name in joins:
            merger.redirect(tokens, merger.merged(joins[node.name], count))
    if any(map(merger.changed_axes, model.graph.outputs)):
        raise InapplicableError("an output is taken from between the attentions")
    return merger.finish()


class _Merger(Resizer):
    """Patches alternate between sources and targets. The sources nearest to a target join it."""

    def __init__(self, model: Model, encoder: Encoder, *, unmerges: bool) -> None:
        super().__init__(model)
        self._prefix, tokens = encoder.prefix, encoder.prefix + encoder.patches
        each = self.store("members", (torch.eye(tokens) if unmerges else torch.ones(tokens, 1)))
        # (batch, tokens, original tokens): what each token stands for, or just for how many.
        self._members = self.call(
            "expand.default", each, [batch_term(model.graph.inputs[0]), -1, -1]
        )
        self._counts: Value | None = None  # (batch, tokens, 1), once some have merged

    def in_proportion(self, attention: Node) -> dict[str, Value]:
        """The arguments that have a token attended to as often as it has members."""
        if self._counts is None:
            return {}
        bias = self.call("transpose.int", self.call("log.default", self._counts), 1, 2)
        if self.model.shapes[attention.operand].ndim == 4:
            bias = self.call("unsqueeze.default", bias, 1)
        if attention.kind == _FUSED:
            return {"attn_mask": bias}
        return {"self": self.call("add.Tensor", self.current(attention.operand), bias)}

    def merged(self, attention: Attention, count: int) -> Value:
        tokens = Value(attention.join.name)
        patches = self.shapes[tokens].shape[1] - self._prefix
        if not (count := _mergeable(patches, count)):
            return tokens
        stays, moves = self._match(attention, (patches + 1) // 2 - count)
        if self._counts is not None:
            tokens = self.call("mul.Tensor", tokens, self._counts)
        self._members = self._sums(self._members, stays, moves)
        self._counts = self.call("sum.dim_IntList", self._members, [2], True)
        return self.call("div.Tensor", self._sums(tokens, stays, moves), self._counts)

    def unmerged(self, tokens: Value) -> Value:
        return self.call("matmul.default", self.call("transpose.int", self._members, 1, 2), tokens)

    def _match(self, attention: Attention, kept: int) -> tuple[Value, Value]:
        """Which sources stay, (batch, kept, sources), and where the rest go, (…, targets, …)."""
        call, keys = self.call, self.current(attention.keys)
        if self.shapes[keys].ndim == 4:
            keys = call("mean.dim", keys, [1])
        if attention.node.kind != _FUSED:
            keys = call("transpose.int", keys, 1, 2)
        squares = call("sum.dim_IntList", call("mul.Tensor", keys, keys), [2], True)
        keys = call("mul.Tensor", keys, call("rsqrt.default", call("add.Tensor", squares, 1e-12)))
        _, sources, targets = self._split(keys)
        cosines = call("matmul.default", sources, call("transpose.int", targets, 1, 2))
        nearest, target = self._top(cosines, 1, dim=2, largest=True)
        _, loneliest = self._top(nearest, kept, dim=1, largest=False)
        # In their old order, which decides the sets of the next layer.
        in_order, _ = self._top(loneliest, kept, dim=1, largest=False)
        stays = self._one_hot(in_order, self.shapes[sources].shape[1])
        leaves = call("rsub.Scalar", call("sum.dim_IntList", stays, [1], True), 1.0)
        moves = call("transpose.int", self._one_hot(target, self.shapes[targets].shape[1]), 1, 2)
        return stays, call("mul.Tensor", moves, leaves)

    def _sums(self, tokens: Value, stays: Value, moves: Value) -> Value:
        prefix, sources, targets = self._split(tokens)
        kept, moved = (self.call("matmul.default", each, sources) for each in (stays, moves))
        parts = [prefix, kept, self.call("add.Tensor", targets, moved)]
        return self.call("cat.default", parts if self._prefix else parts[1:], 1)

    def _split(self, tokens: Value) -> list[Value]:
        ranges = (0, self._prefix, 1), (self._prefix, None, 2), (self._prefix + 1, None, 2)
        return [self.call("slice.Tensor", tokens, 1, *each) for each in ranges]

    def _top(self, scores: Value, count: int, **options: int) -> tuple[Value, Value]:
        found = self.call("topk.default", scores, count, **options).name
        return Value(found, 0), Value(found, 1)

    def _one_hot(self, indices: Value, length: int) -> Value:
        equal = self.call("eq.Tensor", indices, self.store("indices", torch.arange(length)))
        return self.call("_to_copy.default", equal, dtype=torch.float32)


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
