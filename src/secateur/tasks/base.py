"""What a task has to provide, with defaults that hold for any outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.model.graph import leaves, main_output, map_leaves
from secateur.model.inputs import real_positions
from secateur.model.module import SHAPE_BATCH, Model
from secateur.model.readout import returned
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.previews import ChangedAnswer
from secateur.spec.training import Training
from secateur.tasks.metric import Metric

DISPARITY = 100
"""A column whose squares are this many times less than its output's has a scale of its own."""
MOST_COLUMNS = 256
"""A wider axis holds one quantity, such as features."""

SHOWN_CHANGES = 16

_FEWEST_VALUES = 16
_SHOWN_VALUES = 4
_NEAR_TIES = 0.01  # of a map's pixels, which two runtimes may settle either way


@dataclass(frozen=True)
class Predictions:
    """What one pass of a model over a split leaves."""

    metric: Metric
    """The headline."""
    metrics: Mapping[str, Metric]
    """All of them, by name."""
    against_input: bool
    """Whether the headline took a reference model's answers for labels."""
    fidelity: Metric
    """Of all the outputs to the reference model's."""
    expected_drop: float | None
    """The mean of `Task.expected_drop`, where there are classes and no labels."""
    answers: Tensor | None
    """(N, ...): `Task.answers` of each sample; of large maps, every k-th pixel's."""


@dataclass(frozen=True)
class Side:
    """A model before or after a job, for the report."""

    evaluation: Predictions
    predict: Callable[[Batch], Any]


@dataclass(frozen=True)
class Task(ABC):
    """An `output` is all that a model returns, in float32. Per-sample results are (N,)."""

    card: Card

    batch_size: ClassVar[int] = 64
    """The largest default batch for training."""
    matches_features: ClassVar[bool] = False
    """Whether distillation should also match the feature map that the head pools."""
    learnt_by_heart: ClassVar[bool] = False
    """Whether a sample has so short an answer that a trained model knows its training set's."""
    decisions: ClassVar[tuple[str, ...]] = ()
    """Each `Readout.decision` that a model of this task may end in."""

    @classmethod
    @abstractmethod
    def fits(cls, model: Model) -> bool:
        """Whether the model's outputs could mean this."""

    @classmethod
    def plausible(cls, model: Model) -> bool:
        """Whether a model that fits should be taken to do this, with nothing else to go by."""
        return True

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        """Whether labels of a kind that the task takes could be this model's."""
        return True

    def for_split(self, split: Split) -> Self:
        """The task with what it must know of a split's samples, beyond its batches, to score it."""
        return self

    @abstractmethod
    def metric(self) -> Metric:
        """A new, empty one of the default kind."""

    def other_metrics(self) -> list[Metric]:
        """Those that are reported beside it, and that a job may go by instead."""
        return []

    def metrics_for(self, split: Split) -> list[Metric]:
        """All that suit a split, the default first."""
        return [self.metric(), *self.other_metrics()]

    def label_free_metric(self) -> Metric:
        """The default where a reference model's answers stand for the labels."""
        return self.metric()

    def main(self, output: Any) -> Tensor:
        """The part of an output that the task reads."""
        return main_output(output)

    def scores(self, output: Any) -> Tensor:
        """That part in the task's own form, such as logits where the model gives probabilities."""
        return self.main(output)

    def count_classes(self, model: Model) -> int | None:
        return None

    def for_training(self, step: Training, split: Split | None) -> Self:
        """The task with the step's options for its losses. With no split, it only checks them."""
        return self

    def loss(self, output: Any, batch: Batch) -> Tensor:
        """Each sample's loss on its labels. A batch's is their sum over that of `loss_weights`."""
        raise NotImplementedError(f"{type(self).__name__} learns from no labels")

    def loss_weights(self, batch: Batch) -> Tensor:
        return self.counts(batch)

    def counts(self, batch: Batch) -> Tensor:
        """Each sample's weight in a mean of `divergence` or `agreement`."""
        return torch.ones(len(batch), device=batch.main_input.device)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """Each sample's distance from a reference model's output. It needs no labels.

        By default the squared error of each output, on that output's own scale in the batch.
        """
        errors = []
        for ours, theirs in zip(floats(output, batch), floats(reference, batch), strict=True):
            real = real_values(theirs, batch).expand_as(theirs)
            scaled = ((ours - theirs).square() / self.scales(theirs, real)).where(real > 0, 0)
            errors.append(scaled.flatten(1).sum(1) / real.flatten(1).sum(1).clamp(min=1))
        return torch.stack(errors).mean(0)

    def scales(self, output: Tensor, real: Tensor) -> Tensor:
        """The mean square of an output's values, or of each column's where they differ widely."""
        squares = output.square().where(real > 0, 0)
        whole = squares.sum() / real.sum().clamp(min=1) + 1e-24
        if (axis := column_axis(output.shape)) is None:
            return whole
        others = [dim for dim in range(output.ndim) if dim != axis]
        own = squares.sum(others, keepdim=True) / real.sum(others, keepdim=True).clamp(min=1)
        # A column that is mostly zero, or has few values, is small by chance.
        filled = (squares > 0).sum(others, keepdim=True)
        steady = (filled >= _FEWEST_VALUES) & (2 * filled > real.sum(others, keepdim=True))
        return torch.where(steady & (DISPARITY * own < whole), own + 1e-10 * whole, whole)

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The score that each sample would lose if the reference's outputs were the truth."""
        return Task.divergence(self, output, reference, batch).nan_to_num(nan=torch.inf)

    def decide(self, output: Any) -> Tensor | None:
        """The discrete answers, such as classes. None where there are none."""
        return None

    def answers(self, output: Any, batch: Batch) -> Tensor | None:
        """Whole numbers that are equal where the answers are, as many in every batch."""
        return self.decide(output)

    def agreement(self, output: Any, reference: Any, batch: Batch) -> Tensor | None:
        """The share of each sample's answers that are the reference's."""
        ours, theirs = self.decide(output), self.decide(reference)
        if ours is None or theirs is None:
            return None
        return (ours == theirs).reshape(len(batch), -1).float().mean(1)

    def reads_alike(self, variables: Mapping[str, Any], output: Any) -> bool:
        """Whether the report's code, which left these variables, drew this output's answer."""
        decided, name = self.decide(output), self.card.task_info.answer
        if decided is None or not name:
            return True
        ours, theirs = np.ravel(variables[name]), decided.numpy().ravel()
        return ours.shape == theirs.shape and bool(np.mean(ours != theirs) <= _NEAR_TIES)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        """A reference model's output in the form of labels, for data that has none."""
        answers = self.decide(output)
        assert answers is not None, "a task without discrete answers must override this"
        return answers

    def fisher_probe(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        """A random scalar whose gradient has the model's Fisher information as its covariance.

        That is the curvature of `divergence` at the model itself, so it needs no labels.
        """
        total = torch.zeros((), device=generator.device, requires_grad=True)
        scores, main = self.scores(output), self.main(output)
        for leaf in (scores if leaf is main else leaf for leaf in distinct(output)):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                noise = torch.randn(leaf.shape, generator=generator, device=leaf.device)
                noise = self.shape_noise(noise, leaf.detach(), batch, leaf is scores)
                total = total + (leaf * noise).sum()
        return total

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        """White noise, given the Hessian of `divergence` in one output as its covariance."""
        real = real_values(output, batch)
        values = output.numel() / (len(output) if output.ndim else 1)
        return noise * real / (values * self.scales(output, real.expand_as(output))).sqrt()

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        """A function from a teacher's output to the reference for this model's."""
        if (
            teacher.task_info.labels != self.card.task_info.labels
            or teacher.task_info.learns != self.card.task_info.learns
        ):
            raise MismatchError(
                f"teacher: its task is {teacher.task or 'unknown'} and the student's is "
                f"{self.card.task or 'unknown'}; give a teacher for the same task"
            )
        return lambda output: output

    def describe(self, answer: Tensor) -> str:
        """One sample's answer or label in a few words, in the form that `as_labels` gives."""
        values = [f"{value:.4g}" for value in answer.flatten()[: _SHOWN_VALUES + 1].tolist()]
        return ", ".join(values[:_SHOWN_VALUES] + ["..."] * (len(values) > _SHOWN_VALUES))

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        """Fields of `spec.previews.Previews` that show what a job changed."""
        return {"changes": tuple(self.changed_answers(before, after, split))}

    def changed_answers(self, before: Side, after: Side, split: Split) -> Iterator[ChangedAnswer]:
        if not len(chosen := changed_samples(before, after, SHOWN_CHANGES)):
            return
        batch = split.take(chosen)
        was, now = (self.as_labels(side.predict(batch), batch) for side in (before, after))
        labels = batch.labels if self.card.task_info.learns else None
        for row, sample in enumerate(split.modality.shown(batch, split.indices[chosen.numpy()])):
            yield ChangedAnswer(
                **sample,
                label=None if labels is None else self.describe(labels[row]),
                before=self.describe(was[row]),
                after=self.describe(now[row]),
            )


def changed_samples(before: Side, after: Side, count: int) -> Tensor:
    """The places of a random few whose answer changed, or else of those that moved most."""
    was, now = before.evaluation.answers, after.evaluation.answers
    if was is None or now is None:
        errors = torch.from_numpy(after.evaluation.fidelity.rows[:, 0, -1])
        return errors.argsort(descending=True, stable=True)[
            : min(count, int(errors.count_nonzero()))
        ]
    changed = (was != now).any(1).nonzero()[:, 0]
    return changed[torch.randperm(len(changed), generator=torch.Generator().manual_seed(0))[:count]]


def some_of(changed: Sequence[int]) -> list[int]:
    """As many as a report shows, drawn at random."""
    return Random(0).sample(changed, min(len(changed), SHOWN_CHANGES))


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def concatenate(batches: Sequence[Any]) -> Any:
    """Outputs of the same structure, joined along the batch."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*map(leaves, batches), strict=True)
    joined = (
        column[0] if column[0] is None else torch.cat(torch.atleast_1d(column))
        for column in columns
    )
    return map_leaves(lambda _: next(joined), batches[0])


def flatten(output: Any, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Each floating-point output as (N, values), and 1 where a value is not padding."""
    for leaf in floats(output, batch):
        real = real_values(leaf, batch).expand_as(leaf)
        yield leaf.where(real > 0, 0).flatten(1), real.flatten(1)


def column_axis(shape: Sequence[int]) -> int | None:
    """The axis along which one output may join several quantities, as boxes beside scores."""
    if len(shape) < 2:
        return None
    axis = 2 if len(shape) == 3 and shape[2] <= shape[1] else 1
    return axis if 1 < shape[axis] <= MOST_COLUMNS else None


def floats(output: Any, batch: Batch) -> Iterator[Tensor]:
    """The floating-point outputs, each with the batch first and at least one axis more.

    Whole numbers count only where a model returns nothing else.
    """
    discrete = not any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(output))
    for leaf in distinct(output):
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or discrete):
            leaf = leaf if leaf.is_floating_point() else leaf.float()
            leaf = leaf if leaf.shape[:1] == (len(batch),) else leaf.expand(len(batch), *leaf.shape)
            yield leaf if leaf.ndim > 1 else leaf[:, None]


def distinct(output: Any) -> list[Any]:
    """The leaves, less those that only repeat the scores that `with_scores` has put first."""
    if returned(output) is output:
        return [*leaves(output)]
    scores, _, *others = leaves(output)
    return [scores, *(x for x in others if x is None or x.shape != scores.shape)]


def real_tokens(batch: Batch) -> Tensor:
    """(N, L): False at a text's padding."""
    return torch.ones_like(batch.main_input, dtype=torch.bool) if batch.mask is None else batch.mask


def real_values(output: Tensor, batch: Batch) -> Tensor:
    real = real_positions(batch.mask, output.shape, (SHAPE_BATCH, *output.shape[1:]))
    return output.new_ones(()) if real is None else real.to(output.dtype)
