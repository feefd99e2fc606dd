"""The joint loss: `d · teacher term + (1 - d) · label term`, with mixup.

Each term is summed over a part of a batch and divided by a total for the whole batch. The
gradient is then the same however the batch is split, among passes or among devices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.model.readout import returned
from secateur.tasks.base import Task


@dataclass(frozen=True)
class MixedBatch:
    """A batch after mixup (Zhang et al., 2018): blended inputs, once with each set of labels."""

    shares: tuple[tuple[float, Batch], ...]

    @classmethod
    def of(cls, batch: Batch, mix: float = 1.0) -> "MixedBatch":
        """Keep the share `mix` of each sample, and take the rest from its neighbour."""
        if mix == 1:
            return cls(((1.0, batch),))
        inputs = tuple(x.roll(1, 0).lerp(x, mix) for x in batch.inputs)
        return cls._with_labels(replace(batch, inputs=inputs), mix)

    @classmethod
    def cut(cls, batch: Batch, area: float, place: Sequence[float]) -> "MixedBatch":
        """CutMix (Yun et al., 2019): a box of about this `area` comes from the neighbour."""
        images, box = batch.main_input.clone(), []
        for length, at in zip(images.shape[2:], place, strict=True):
            side = round(length * area**0.5)
            box.append(slice(start := round(at * (length - side)), start + side))
        rows, columns = box
        images[..., rows, columns] = patch = images[..., rows, columns].roll(1, 0)
        return cls._with_labels(
            replace(batch, inputs=(images,)), 1 - patch.numel() / images.numel()
        )

    @classmethod
    def _with_labels(cls, batch: Batch, mix: float) -> "MixedBatch":
        if batch.labels is None:
            return cls(((1.0, batch),))
        return cls(((mix, batch), (1 - mix, replace(batch, labels=batch.labels.roll(1, 0)))))

    @property
    def batch(self) -> Batch:
        return self.shares[0][1]

    def parts(self, count: int) -> Iterator["MixedBatch"]:
        """At most `count` parts, of sizes as even as can be."""
        total = len(self.batch)
        count = min(count, total)
        for index in range(count):
            rows = slice(total * index // count, total * (index + 1) // count)
            yield MixedBatch(tuple((share, batch[rows]) for share, batch in self.shares))


@dataclass(frozen=True)
class JointLoss:
    task: Task
    teacher_weight: float = 0.0
    own: Callable[[Any, Any], Tensor] | None = None
    """The user's loss on labels, in place of the task's."""

    def totals(self, mixed: MixedBatch) -> Tensor:
        """(2,): what the summed label term and teacher term of this batch are to be divided by."""
        batch = mixed.batch  # mixup's second labels are the same ones in another order
        counts = self.task.counts(self._for_task(batch))
        weights = counts.new_ones(len(batch)) if self.own else self.task.loss_weights(batch)
        return torch.stack([weights.sum().to(counts), counts.sum()])

    def sums(self, output: Any, reference: Any, mixed: MixedBatch) -> Tensor:
        """(2,): the label term and the teacher term, each summed over the samples."""
        task = self.task
        label = teacher = torch.zeros((), device=mixed.batch.main_input.device)
        for share, batch in mixed.shares:
            if self.teacher_weight < 1 and batch.labels is not None:
                label = label + share * self._label_sum(output, batch)
            if reference is not None:
                batch = self._for_task(batch)
                divergence = task.divergence(output, reference, batch)
                teacher = teacher + share * (divergence * task.counts(batch)).sum()
        return torch.stack([label, teacher])

    def combine(self, terms: Tensor) -> Tensor:
        return (1 - self.teacher_weight) * terms[0] + self.teacher_weight * terms[1]

    def _label_sum(self, output: Any, batch: Batch) -> Tensor:
        if self.own is None:
            return self.task.loss(output, batch).sum()
        return self.own(returned(output), batch.labels).mean() * len(batch)

    def _for_task(self, batch: Batch) -> Batch:
        """Labels that only the user's loss reads may mean nothing to the task."""
        return replace(batch, labels=None) if self.own else batch
