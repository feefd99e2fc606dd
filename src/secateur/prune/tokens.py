"""Merging similar tokens in a vision transformer, down to a fixed number after each attention.

This builds on ToMe (Bolya et al., "Token Merging: Your ViT But Faster", 2023): bipartite matching
by the cosine of the keys, weighted means, and proportional attention. A merge is a product with a
matrix of zeros and ones, since runtimes do those faster than they scatter.

Where only the class token is read, its attention says which tokens matter. Those are merged last
and weigh more in a mean, and the last MLP computes the class token alone. Otherwise every patch
matters alike, and tokens are copied back to their places after the last layer.
"""

from collections.abc import Iterable

import numpy as np
import torch

from secateur.model.graph import Value, batch_term
from secateur.model.module import Model
from secateur.prune.encoder import Attention, Encoder
from secateur.prune.resizing import InapplicableError, Resizer

Schedule = tuple[int, ...]
"""The patches that are left after each attention."""

_FLOOR = 0.06  # of the patches, which the class token still needs in the last layers
_RATES = np.geomspace(0.2, 8, 160)


def schedules(encoder: Encoder) -> list[Schedule]:
    """Those on offer, from the one that merges nothing to the deepest."""
    layers = np.arange(1, len(encoder.attentions) + 1)
    if encoder.prefix_only:
        # Early patches still differ, and late ones cost little, so most go in the middle layers.
        depths = np.outer([0, *_RATES], layers / len(layers))
        left = encoder.patches * (_FLOOR + (1 - _FLOOR) * np.exp(-depths * (depths + 0.2)))
        left[:, -1] = 0
    else:
        left = encoder.patches - np.outer(range(encoder.patches // 4 + 1), layers)
    return list(dict.fromkeys(reachable(encoder, wanted) for wanted in left))


def merged_share(encoder: Encoder, schedule: Schedule) -> float:
    """About the share of the work that is left, with an attention as a third of its layer."""
    tokens = encoder.prefix + np.array([encoder.patches, *schedule])
    return round(float((tokens[:-1] + 2 * tokens[1:]).mean() / (3 * tokens[0])), 6)


def reachable(encoder: Encoder, wanted: Iterable[float]) -> Schedule:
    """The nearest schedule that can be kept: every second patch is a source, and one must stay."""
    left = [encoder.patches]
    for patches in wanted:
        left.append(max(min(round(patches), left[-1]), left[-1] - (left[-1] - 1) // 2))
    return (*left[1:-1], 0 if encoder.prefix_only else left[-1])


def merge_tokens(model: Model, encoder: Encoder, schedule: Schedule) -> Model:
    """The model that merges by this schedule. It shares its tensors."""
    last, prefix_only = encoder.attentions[-1].join, encoder.prefix_only
    merger = _Merger(model, encoder)
    attentions = {attention.node.name: attention for attention in encoder.attentions}
    joins = {a.join.name: (a, left) for a, left in zip(encoder.attentions, schedule, strict=True)}
    for node in model.graph.nodes:
        attention, tokens = attentions.get(node.name), Value(node.name)
        merger.follow(node, **(merger.in_proportion(attention) if attention else {}))
        if node is last and prefix_only:
            merger.redirect(tokens, merger.call("slice.Tensor", tokens, 1, 0, encoder.prefix))
        elif node is encoder.end and not prefix_only:
            merger.redirect(tokens, merger.unmerged(tokens))
        elif node.name in joins:
            merger.redirect(tokens, merger.merged(*joins[node.name]))
    if any(map(merger.changed_axes, model.graph.outputs)):
        raise InapplicableError("an output is taken from between the attentions")
    return merger.finish()


class _Merger(Resizer):
    """Patches alternate between sources and targets. The sources cheapest to merge join one."""

    def __init__(self, model: Model, encoder: Encoder) -> None:
        super().__init__(model)
        self._prefix, self._prefix_only = encoder.prefix, encoder.prefix_only
        tokens = encoder.prefix + encoder.patches
        each = torch.ones(tokens, 1) if encoder.prefix_only else torch.eye(tokens)
        sizes = [batch_term(model.graph.inputs[0]), -1, -1]
        # (batch, tokens, original tokens): what each token stands for, or just for how many.
        self._members = self.call("expand.default", self.store("members", each), sizes)
        self._counts = self._row_sums(self._members)  # (batch, tokens, 1)
        self._bias: Value | None = None  # their logarithms, once some have merged

    def in_proportion(self, attention: Attention) -> dict[str, Value]:
        """The arguments that have a token attended to as often as it has members."""
        if self._bias is None:
            return {}
        if attention.fused:
            return {"attn_mask": self._bias}
        return {"self": self.call("add.Tensor", self.current(attention.node.operand), self._bias)}

    def merged(self, attention: Attention, left: int) -> Value:
        call, tokens = self.call, Value(attention.join.name)
        patches = self.shapes[tokens].shape[1] - self._prefix
        if left >= patches:
            return tokens
        importance = self._class_attention(attention) if self._prefix_only else self._counts
        roots = call("sqrt.default", importance)
        stays, moves = self._match(attention, roots, kept=left - patches // 2)
        weights = call("mul.Tensor", roots, call("sqrt.default", self._counts))
        self._members = self._sums(self._members, stays, moves)
        self._counts = self._row_sums(self._members)
        self._bias = call("transpose.int", call("log.default", self._counts), 1, 2)
        if self.shapes[self.current(attention.keys)].ndim == 4:
            self._bias = call("unsqueeze.default", self._bias, 1)
        totals = self._sums(call("mul.Tensor", tokens, weights), stays, moves)
        return call("div.Tensor", totals, self._sums(weights, stays, moves))

    def unmerged(self, tokens: Value) -> Value:
        return self.call("matmul.default", self.call("transpose.int", self._members, 1, 2), tokens)

    def _class_attention(self, attention: Attention) -> Value:
        """(batch, tokens, 1): what the first token pays to each, as a mean over the heads."""
        call, node = self.call, attention.node
        if attention.fused:
            query = call("slice.Tensor", self.current(node["query"]), -2, 0, 1)
            query = call("mul.Tensor", query, node["scale"] or self.shapes[query].shape[-1] ** -0.5)
            keys = call("transpose.int", self.current(attention.keys), -2, -1)
            scores = call("matmul.default", query, keys)
            scores = scores if self._bias is None else call("add.Tensor", scores, self._bias)
            paid = call("softmax.int", scores, -1)
        else:
            paid = call("slice.Tensor", Value(node.name), -2, 0, 1)
        paid = call("mean.dim", paid, [1]) if self.shapes[paid].ndim == 4 else paid
        return call("add.Tensor", call("transpose.int", paid, 1, 2), 1e-6)  # it divides later

    def _directions(self, attention: Attention) -> Value:
        """(batch, tokens, channels): each token's keys in all heads, as one unit vector."""
        call, keys = self.call, self.current(attention.keys)
        keys = keys if attention.fused else call("transpose.int", keys, -2, -1)
        if self.shapes[keys].ndim == 4:
            keys = call("flatten.using_ints", call("transpose.int", keys, 1, 2), 2)
        squares = call("add.Tensor", self._row_sums(call("mul.Tensor", keys, keys)), 1e-12)
        return call("mul.Tensor", keys, call("rsqrt.default", squares))

    def _match(self, attention: Attention, masses: Value, kept: int) -> tuple[Value, Value]:
        """Which sources stay, (batch, kept, sources), and where the rest go, (…, targets, …).

        A merge costs what it does in Ward's clustering: the distance over 1/mass + 1/mass.
        """
        call = self.call
        _, sources, targets = self._split(self._directions(attention))
        _, ours, theirs = self._split(call("reciprocal.default", masses))
        cosines = call("matmul.default", sources, call("transpose.int", targets, 1, 2))
        lightness = call("add.Tensor", ours, call("transpose.int", theirs, 1, 2))
        costs = call("div.Tensor", call("rsub.Scalar", cosines, 1.0), lightness)
        least, target = self._top(costs, 1, dim=2, largest=False)
        _, dearest = self._top(least, kept, dim=1, largest=True)
        # In their old order, which decides the sets of the next layer.
        in_order, _ = self._top(dearest, kept, dim=1, largest=False)
        stays = self._one_hot(in_order, self.shapes[sources].shape[1])
        leaves = call("rsub.Scalar", call("sum.dim_IntList", stays, [1], True), 1.0)
        moves = call("transpose.int", self._one_hot(target, self.shapes[targets].shape[1]), 1, 2)
        return stays, call("mul.Tensor", moves, leaves)

    def _row_sums(self, tokens: Value) -> Value:
        return self.call("sum.dim_IntList", tokens, [2], True)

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
