"""How much divergence each matrix would add in each type, from one pass backward.

With labels drawn from the model's own probabilities, an error e in a layer's outputs adds
(g · e)² / 2 of KL, where g is the gradient there. A few rows are rounded to find e for each type.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from secateur.language.context import LanguageContext
from secateur.language.corpus import Passage
from secateur.language.decoder import Decoder
from secateur.language.families import EMBEDDING
from secateur.language.forward import DecoderLayer, FinalNorm, OutputLayer, embed, embedding_scale
from secateur.language.grids import FLOAT, GRIDS
from secateur.language.rounding import Hessian, round_matrix
from secateur.language.sampling import draw
from secateur.model.products import gram

Losses = dict[str, dict[str, float]]
"""For each matrix, the KL that it is expected to add in each type that it can have."""

_TOKENS = 2048
_SAMPLED_ROWS = 48
_OUTPUT_TOKENS = 128  # whose logits are held at once


class _Curvature:
    """Of the KL in one matrix, as the product of a weight for each row and a Hessian."""

    def __init__(self) -> None:
        self.rows = self.products = torch.zeros(())
        self.tokens = 0

    def watch(self, x: Tensor, y: Tensor) -> Tensor:
        y.register_hook(
            lambda gradient: self._add(x.detach().flatten(0, -2), gradient.flatten(0, -2))
        )
        return y

    def factors(self) -> tuple[Tensor, Tensor]:
        """What a unit of squared error costs, by row and by column."""
        return self.rows / (self.rows.sum() + 1e-30), Hessian.of(self.products, self.tokens).pivots

    def _add(self, x: Tensor, gradient: Tensor) -> None:
        squares = gradient.square()
        if not self.tokens:
            self.products = x.new_zeros(x.shape[1], x.shape[1])
        self.rows = self.rows + squares.sum(0)
        gram(x * squares.sum(1, keepdim=True).sqrt(), into=self.products)
        self.tokens += len(x)


def expected_losses(
    model: Decoder, passages: Sequence[Passage], context: LanguageContext
) -> Losses:
    lengths = accumulate((len(passage.ids) for passage in passages), initial=0)
    passages = [each for each, before in zip(passages, lengths, strict=False) if before < _TOKENS]
    tokens = sum(int(passage.scored.sum()) for passage in passages)
    random = torch.Generator().manual_seed(context.seed)
    losses: Losses = {name: defaultdict(float) for name in model.matrices}
    for name, rows, columns in _curvatures(model, passages, context, random):
        weight = model.weights[name]
        norms = torch.cat([part.to(columns).square() @ columns for part in weight.split(4096)])
        stakes = (rows * norms).cpu().double() + 1e-30
        drawn = torch.multinomial(stakes, _SAMPLED_ROWS, replacement=True, generator=random)
        sample = weight[drawn].to(columns)
        for kind in context.runtime.types_for(model, name):
            error = 0.0
            if kind != FLOAT:
                errors = round_matrix(sample, GRIDS[kind], columns).values().to(sample) - sample
                error = float((errors.square() @ columns / (norms[drawn] + 1e-30)).mean())
            losses[name][kind] += error * float(stakes.sum()) / (2 * tokens)
    return {name: dict(each) for name, each in losses.items()}


def _curvatures(
    model: Decoder, passages: Sequence[Passage], context: LanguageContext, random: torch.Generator
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """From the last matrix to the first. A tied embedding comes twice, once for each use."""
    device, count = context.device, model.architecture.layers
    states, inputs = [embed(model, each.ids[None], device) for each in passages], []
    for index in range(count):
        context.reporter.progress("weighing the layers", index / (4 * count))
        inputs.append([x.bfloat16() for x in states])  # half the memory, and only a weighting
        states = list(map(DecoderLayer(model, index, device), states))

    gradients, head = _output_gradients(model, passages, states, random)
    yield model.head, *head.factors()
    for index in reversed(range(count)):
        context.reporter.progress("weighing the layers", 1 - 3 * index / (4 * count))
        layer, found = DecoderLayer(model, index, device), defaultdict[str, _Curvature](_Curvature)
        layer.tap = lambda name, x, y: found[name].watch(x, y)  # noqa: B023
        for place, stored in enumerate(inputs.pop()):
            with torch.enable_grad():
                x = stored.float().requires_grad_()
                (gradients[place],) = torch.autograd.grad(layer(x), x, gradients[place])
        for name, curvature in found.items():
            yield layer.prefix + name, *curvature.factors()

    squares = (torch.cat(gradients, 1)[0] * embedding_scale(model.architecture)).square()
    ids = torch.cat([passage.ids for passage in passages]).to(device)
    rows = squares.new_zeros(len(model.weights[EMBEDDING])).index_add_(0, ids, squares.sum(1))
    yield EMBEDDING, rows / (rows.sum() + 1e-30), squares.sum(0)


@torch.enable_grad()
def _output_gradients(
    model: Decoder, passages: Sequence[Passage], states: list[Tensor], random: torch.Generator
) -> tuple[list[Tensor], _Curvature]:
    norm, output = FinalNorm(model, states[0].device), OutputLayer(model, states[0].device)
    curvature, gradients = _Curvature(), []
    output.tap = lambda _, x, y: curvature.watch(x, y)
    for passage, state in zip(passages, states, strict=True):
        x = state.requires_grad_()
        for places in passage.scored.nonzero()[:, 0].split(_OUTPUT_TOKENS):
            logits = output(norm(x[0, places - 1]))
            labels = draw(logits.detach(), random)
            torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        assert x.grad is not None
        gradients.append(x.grad)
    return gradients, curvature
