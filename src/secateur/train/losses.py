"""The joint loss: `d · teacher term + (1 - d) · cross-entropy`, with mixup.

Each term is summed over a part of a batch and divided by a total for the whole batch. The
gradient is then the same however the batch is split, among passes or among devices.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.feed import IGNORE
from secateur.evaluation.inference import resized


@dataclass(frozen=True)
class MixedBatch:
    """Images, and the labels that they are a blend of."""

    images: Tensor
    labels: tuple[tuple[float, Tensor], ...]
    """Shares with their (N,) or (N, H, W) labels: one as a rule, two after mixup, or none."""

    @classmethod
    def of(cls, images: Tensor, labels: Tensor | None, mix: float = 1.0) -> "MixedBatch":
        """Keep the share `mix` of each image, and take the rest from its neighbour in the batch."""
        if mix == 1:
            return cls(images, () if labels is None else ((1.0, labels),))
        blend = images.roll(1, 0).lerp(images, mix)
        return cls(blend, () if labels is None else ((mix, labels), (1 - mix, labels.roll(1, 0))))

    def parts(self, count: int) -> Iterator["MixedBatch"]:
        """At most `count` parts, of sizes as even as can be."""
        total = len(self.images)
        count = min(count, total)
        for index in range(count):
            rows = slice(total * index // count, total * (index + 1) // count)
            yield MixedBatch(
                self.images[rows], tuple((s, labels[rows]) for s, labels in self.labels)
            )


def divergence(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ student) times T², for each image or pixel: (N, C, ...) to (N, ...)."""
    ours, theirs = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    return (theirs.exp() * (theirs - ours)).sum(1) * temperature**2


@dataclass(frozen=True)
class JointLoss:
    teacher_weight: float = 0.0
    teacher_term: Literal["kl", "mse"] = "kl"
    temperature: float = 1.0
    label_smoothing: float = 0.0
    class_weights: Tensor | None = None

    def totals(self, mixed: MixedBatch) -> Tensor:
        """(2,): what the summed label term and teacher term of this mixed are to be divided by."""
        if not mixed.labels:
            return torch.tensor([0.0, len(mixed.images)], device=mixed.images.device)
        _, labels = mixed.labels[0]  # mixup's second labels are the same ones in another order
        counted = labels[labels != IGNORE]
        count = torch.tensor(float(len(counted)), device=labels.device)
        if self.class_weights is None:
            return torch.stack([count, count])
        return torch.stack([self.class_weights.to(labels.device)[counted].sum(), count])

    def sums(self, logits: Tensor, taught: Tensor | None, mixed: MixedBatch) -> Tensor:
        """(2,): the label term and the teacher term, each summed over images or counted pixels.

        `taught` holds the teacher's logits for the student's last outputs; any before them are
        not real classes.
        """
        if mixed.labels:
            logits = resized(logits, mixed.labels[0][1].shape[1:])
        label = teacher = logits.new_zeros(())
        if self.teacher_weight < 1:
            for share, labels in mixed.labels:
                label = label + share * self._cross_entropy(logits, labels)
        if taught is not None:
            teacher = self._teacher_sum(logits[:, -taught.shape[1] :], taught, mixed)
        return torch.stack([label, teacher])

    def combine(self, terms: Tensor) -> Tensor:
        return (1 - self.teacher_weight) * terms[0] + self.teacher_weight * terms[1]

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        # Summed here, since CUDA's own reduction over pixels is not deterministic.
        return functional.cross_entropy(
            logits,
            labels,
            None if self.class_weights is None else self.class_weights.to(logits.device),
            ignore_index=IGNORE,
            reduction="none",
            label_smoothing=self.label_smoothing,
        ).sum()

    def _teacher_sum(self, logits: Tensor, taught: Tensor, mixed: MixedBatch) -> Tensor:
        taught = resized(taught, logits.shape[2:])
        if self.teacher_term == "kl":
            gaps = divergence(logits, taught, self.temperature)
        else:
            gaps = (logits - taught).square().mean(1)
        if not mixed.labels:
            return gaps.mean() * len(gaps)
        return (gaps * sum(share * (labels != IGNORE) for share, labels in mixed.labels)).sum()
