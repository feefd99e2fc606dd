"""A decoder's scores on passages, beside a reference's.

Only final states are kept for a whole split. Logits exist for a few tokens at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from secateur.language.corpus import Passage
from secateur.language.decoder import Decoder
from secateur.language.forward import OutputLayer, final_states
from secateur.language.runtimes import DecoderRuntime
from secateur.span import Span
from secateur.spec.events import Reporter

METRICS = ("perplexity", "token_accuracy", "kl", "agreement")
_LOGITS = 2**23  # that are held at once
_MOST_LOSS = 80  # nats; the perplexity of a ruined model is still a number


@dataclass(frozen=True)
class TokenScores:
    sums: Tensor
    """(passages, metrics). For the perplexity, they are of the loss."""
    counts: Tensor
    """(passages,): the scored tokens."""

    def value(self, metric: str) -> float:
        return self.estimate(metric)[0]

    def estimate(self, metric: str, level: float = 0.95) -> tuple[float, float, float]:
        """The score, and the ends of its interval."""
        mean, low, high = self._mean(self.sums[:, METRICS.index(metric)], level)
        scale = math.exp if metric == "perplexity" else float
        return scale(mean), scale(low), scale(high)

    def drop(
        self, before: "TokenScores", metric: str, level: float = 0.95
    ) -> tuple[float, float, float]:
        """In the units of `max_drop`, with the ends of its paired interval."""
        rises = (self.sums - before.sums)[:, METRICS.index(metric)]
        mean, low, high = self._mean(rises if metric in ("perplexity", "kl") else -rises, level)
        scale = math.expm1 if metric == "perplexity" else float
        return scale(mean), scale(low), scale(high)

    def _mean(self, sums: Tensor, level: float) -> tuple[float, float, float]:
        """Over tokens. Those of one passage go together, so passages are the interval's samples."""
        total, count = float(self.counts.sum()), len(sums)
        mean = float(sums.sum()) / total
        variance = float((sums - mean * self.counts).square().sum()) * count / max(1, count - 1)
        half = NormalDist().inv_cdf((1 + level) / 2) * variance**0.5 / total
        return mean, mean - half, mean + half


class DecoderScorer:
    """Scores models on fixed passages, against a float reference."""

    def __init__(
        self,
        reference: Decoder,
        passages: Sequence[Passage],
        device: torch.device,
        reporter: Reporter,
    ) -> None:
        self.reference, self.passages, self._device = reference, passages, device
        self._texts = [passage.ids for passage in passages]
        self._states = final_states(reference, self._texts, device, reporter)

    def score(
        self, model: Decoder, reporter: Reporter, runtime: DecoderRuntime | None = None
    ) -> TokenScores:
        """As the runtime computes its file, or else by simulation."""
        if runtime:
            states = runtime.final_states(model, self._texts, Span(reporter, "", 0, 0.8))
        elif model is self.reference:
            states = self._states
        else:
            states = final_states(model, self._texts, self._device, Span(reporter, "", 0, 0.8))
        expected = OutputLayer(self.reference, self._device)
        found = expected if model is self.reference else OutputLayer(model, self._device)
        rows, sums = max(1, _LOGITS // len(model.weights[model.head])), []
        for passage, theirs, ours in zip(self.passages, self._states, states, strict=True):
            total = torch.zeros(len(METRICS), dtype=torch.float64)
            for places in passage.scored.nonzero()[:, 0].split(rows):
                p = expected(theirs[places - 1]).log_softmax(1)
                q = p if ours is theirs else found(ours[places - 1]).log_softmax(1)
                total += _by_token(p, q, passage.ids[places].to(q.device)).sum(0).cpu()
            sums.append(total)
            reporter.progress("scoring", 0.8 + 0.2 * len(sums) / len(states))
        counts = torch.stack([passage.scored.sum() for passage in self.passages])
        return TokenScores(torch.stack(sums), counts.double())


def _by_token(p: Tensor, q: Tensor, labels: Tensor) -> Tensor:
    """(tokens, metrics), from the log-probabilities of the reference and of the model."""
    loss, kl = -q.gather(1, labels[:, None])[:, 0], (p.exp() * (p - q)).sum(1)
    loss, kl = (each.nan_to_num(_MOST_LOSS).clamp(0, _MOST_LOSS) for each in (loss, kl))
    chosen = q.argmax(1)
    return torch.stack([loss, chosen == labels, kl, chosen == p.argmax(1)], 1)
