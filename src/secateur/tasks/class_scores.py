"""What classification and segmentation share: logits on axis 1, and one true class for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.dataset import IGNORE
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.base import suggest
from secateur.spec.classes import find_classes
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.models import Card
from secateur.spec.previews import ClassChange
from secateur.spec.training import Distill, Training
from secateur.tasks.base import Side, Task
from secateur.tasks.confusion import ConfusionMatrix, class_name
from secateur.tasks.heads import vector_width

PROBE_TEMPERATURE = 4.0
"""Softmax temperature for the Fisher estimate. At 1, confident samples give almost no gradient."""

_SHOWN_CLASSES = 12


@dataclass(frozen=True)
class ClassScores(Task):
    """Cross-entropy on labels, and distillation after Hinton, Vinyals and Dean (2015)."""

    teacher_term: Literal["kl", "mse"] = "kl"
    temperature: float = 1.0
    label_smoothing: float = 0.0
    class_weights: Tensor | None = None

    balances_classes: ClassVar[bool] = False
    """Whether `class_weights` is `auto` by default."""

    def count_classes(self, model: Model) -> int | None:
        return vector_width(model)

    def scores(self, output: Any) -> Tensor:
        """(N, C, ...) logits. One logit z stands for the pair (0, z)."""
        logits = to_logits(self.main(output), self.card)
        logits = logits if self.card.task_info.dense else logits.reshape(len(logits), -1)
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def logits(self, output: Any, batch: Batch) -> Tensor:
        """At the size of the labels, where there are any."""
        logits = self.scores(output)
        return logits if batch.labels is None else resized(logits, batch.labels.shape[1:])

    def describe(self, answer: Tensor) -> str:
        return class_name(self.card, int(answer))

    def for_training(self, step: Training, split: Split | None) -> Self:
        weights = given_class_weights(step, self.card)
        automatic = step.class_weights == "auto" or (
            step.class_weights is None and self.balances_classes
        )
        if automatic and split is not None and split.labelled:
            counts = split.class_counts()
            weights = 1 / torch.log(1.02 + counts / counts.sum().clamp(min=1))  # as in ENet
        task = replace(self, label_smoothing=step.label_smoothing, class_weights=weights)
        if isinstance(step, Distill):
            task = replace(task, teacher_term=step.loss, temperature=step.temperature or 1.0)
        return task

    def loss(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        logits = self.logits(output, batch)
        # Summed here, since CUDA's own reduction over pixels is not deterministic.
        losses = functional.cross_entropy(
            logits,
            batch.labels,
            None if self.class_weights is None else self.class_weights.to(logits.device),
            ignore_index=IGNORE,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return _per_sample(losses)

    def loss_weights(self, batch: Batch) -> Tensor:
        if (labels := batch.labels) is None or self.class_weights is None:
            return self.counts(batch)
        weights = self.class_weights.to(labels.device)[labels.clamp(min=0)]
        return _per_sample(weights * (labels != IGNORE))

    def counts(self, batch: Batch) -> Tensor:
        """The labelled pixels of each image, where there are masks."""
        if batch.labels is None:
            return super().counts(batch)
        return _per_sample(batch.labels != IGNORE).float()

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """KL(reference ‖ output) times T², or the squared difference of the logits."""
        ours, theirs = self._paired(output, reference, batch)
        if self.teacher_term == "mse":
            return self.mean_by_sample((ours - theirs).square().mean(1), batch)
        ours, theirs = ((logits / self.temperature).log_softmax(1) for logits in (ours, theirs))
        return (
            self.mean_by_sample((theirs.exp() * (theirs - ours)).sum(1), batch)
            * self.temperature**2
        )

    def agreement(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        ours, theirs = self._paired(output, reference, batch)
        return self.mean_by_sample(ours.argmax(1) == theirs.argmax(1), batch)

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        odds = self.scores(reference).softmax(1)
        lost = odds.amax(1) - odds.gather(1, self.decide(output)[:, None])[:, 0]
        return lost.reshape(len(batch), -1).mean(1)

    def decide(self, output: Any) -> Tensor:
        return self.scores(output).argmax(1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        if not is_main:
            return super().shape_noise(noise, output, batch, is_main)
        return softmax_noise(noise, output) / output[0, 0].numel() ** 0.5

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        super().align_teacher(teacher)
        columns, theirs = class_columns(teacher, self.card), replace(self, card=teacher)

        def align(output: Any) -> Tensor:
            logits = theirs.scores(output)[:, columns]
            return from_logits(
                logits.diff(dim=1) if self.card.num_classes == 1 else logits, self.card
            )

        return align

    def class_changes(self, before: Side, after: Side, score: str) -> tuple[ClassChange, ...]:
        """The classes that lost most, by a field of `ClassScore`."""
        was, now = (side.evaluation.metrics.get(self.metric().name) for side in (before, after))
        if not (isinstance(was, ConfusionMatrix) and isinstance(now, ConfusionMatrix)):
            return ()  # there are no labels
        scores = (matrix.per_class(self.card, was.occurring()) for matrix in (was, now))
        changes = [
            ClassChange(
                name=a.name, support=a.support, before=getattr(a, score), after=getattr(b, score)
            )
            for a, b in zip(*scores, strict=True)
            if a.support
        ]
        return worst_first(changes)

    def _paired(self, output: Any, reference: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """An aligned teacher lacks the outputs before the student's first real class."""
        ours, theirs = self.logits(output, batch), self.scores(reference)
        return ours[:, -theirs.shape[1] :], resized(theirs, ours.shape[2:])

    def mean_by_sample(self, values: Tensor, batch: Batch) -> Tensor:
        """(N, ...) to (N,), over the pixels that count."""
        if batch.labels is None:
            return values.reshape(len(batch), -1).float().mean(1)
        return _per_sample(values * (batch.labels != IGNORE)) / self.counts(batch).clamp(min=1)


def softmax_noise(noise: Tensor, logits: Tensor) -> Tensor:
    """White noise, given the covariance diag(p) - p pᵀ along axis 1."""
    root = (logits / PROBE_TEMPERATURE).softmax(1).sqrt()
    return root * noise - root**2 * (root * noise).sum(1, keepdim=True)


def worst_first(changes: list[ClassChange]) -> tuple[ClassChange, ...]:
    return tuple(sorted(changes, key=lambda c: (c.after - c.before, c.after))[:_SHOWN_CLASSES])


def resized(logits: Tensor, size: torch.Size) -> Tensor:
    """A segmenter's (N, C, h, w) logits at `size`; a classifier's as they are."""
    if logits.shape[2:] == size:
        return logits
    return functional.interpolate(logits, size, mode="bilinear", align_corners=False)


def to_logits(output: Tensor, card: Card) -> Tensor:
    """Undo the softmax or the sigmoid that a model ends in."""
    if card.activation == "softmax":
        return output.clamp(min=torch.finfo(output.dtype).tiny).log()
    return output.logit(torch.finfo(output.dtype).eps / 2) if card.activation else output


def from_logits(logits: Tensor, card: Card) -> Tensor:
    if card.activation == "softmax":
        return logits.softmax(1)
    return logits.sigmoid() if card.activation else logits


def _per_sample(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def given_class_weights(step: Training, card: Card) -> Tensor | None:
    """A weight for each output, where the step lists or names them. Unnamed classes weigh 1."""
    given = step.class_weights
    if given is None or isinstance(given, str):
        return None
    count = card.class_count
    if isinstance(given, dict):
        names = card.classes or tuple(map(str, range(count)))
        if unknown := [name for name in given if name not in names]:
            raise InvalidRequestError(
                f"class_weights: no class is called {unknown[0]!r}; {suggest(unknown[0], names)}"
            )
        given = tuple(given.get(name, 1.0) for name in names)
    if len(given) != count or not any(given):
        raise InvalidRequestError(
            f"class_weights: give one for each of the model's {count} classes, not all zero "
            f'(there are {len(given)}), or write "auto"'
        )
    return torch.tensor([1.0] * card.class_offset + list(given))


def class_columns(teacher: Card, student: Card) -> list[int]:
    """For each of the student's classes, the teacher's output. Refuses a teacher that lacks one."""
    if teacher.classes and student.classes and teacher.classes != student.classes:
        found = find_classes(student.classes, teacher.classes)
        if missing := [name for name in student.classes if not found.get(name)]:
            raise MismatchError(
                f"teacher: it has other classes than the student, and lacks {len(missing)} of "
                f"them, such as {missing[0]!r}; give a teacher trained on the same classes, or "
                "load it with the right `classes`"
            )
        return [teacher.class_offset + found[name][0] for name in student.classes]
    theirs, ours = teacher.class_count, student.class_count
    if theirs != ours:
        raise MismatchError(
            f"teacher: it has {theirs} classes and the student has {ours}; give a teacher trained "
            "on the same classes, or load it with `classes` or `class_offset` to say which is which"
        )
    return list(range(teacher.class_offset, teacher.class_offset + theirs))
