"""What a task has to provide, with defaults that hold for any outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.feed import Split
from secateur.model.graph import leaves, main_output
from secateur.model.inputs import real_positions
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.training import Training
from secateur.tasks.metric import Metric


@dataclass(frozen=True)
class Evaluation:
    """What one pass of a model over a split leaves."""

    metric: Metric
    answers: Tensor | None
    """(N, ...): `Task.decide` of each sample; of large maps, every k-th pixel's."""


@dataclass(frozen=True)
class Side:
    """A model before or after a job, for the report."""

    evaluation: Evaluation
    predict: Callable[[Batch], Any]


@dataclass(frozen=True)
class Task(ABC):
    """An `output` is all that a model returns, in float32. Per-sample results are (N,)."""

    card: Card

    batch_size: ClassVar[int] = 64
    """The largest default batch for training."""
    matches_features: ClassVar[bool] = False
    """Whether distillation should also match the feature map that the head pools."""

    @classmethod
    @abstractmethod
    def fits(cls, model: Model) -> bool:
        """Whether the model's outputs could mean this."""

    @abstractmethod
    def metric(self) -> Metric:
        """A new, empty one."""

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
        return torch.ones(len(batch), device=batch.images.device)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """Each sample's distance from a reference model's output. It needs no labels.

        By default the squared error of each output, over that output's mean square in the batch.
        """
        errors = []
        for (ours, real), (theirs, _) in zip(
            flatten(output, batch), flatten(reference, batch), strict=True
        ):
            scale = (theirs.square() * real).sum() / real.sum().clamp(min=1) + 1e-12
            errors.append(
                ((ours - theirs).square() * real).sum(1) / real.sum(1).clamp(min=1) / scale
            )
        return torch.stack(errors).mean(0)

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The score that each sample would lose if the reference's outputs were the truth."""
        return Task.divergence(self, output, reference, batch).nan_to_num(nan=torch.inf)

    def decide(self, output: Any) -> Tensor | None:
        """The discrete answers, such as classes. None where there are none."""
        return None

    def agreement(self, output: Any, reference: Any, batch: Batch) -> Tensor | None:
        """The share of each sample's answers that are the reference's."""
        ours, theirs = self.decide(output), self.decide(reference)
        if ours is None or theirs is None:
            return None
        return (ours == theirs).reshape(len(batch), -1).float().mean(1)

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
        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                noise = torch.randn(leaf.shape, generator=generator, device=leaf.device)
                noise = self.shape_noise(noise, leaf.detach(), batch, leaf is main_output(output))
                total = total + (leaf * noise).sum()
        return total

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        """White noise, given the Hessian of `divergence` in one output as its covariance."""
        real = _real(output, batch)
        norm = (output * real).square().sum().div(len(output) if output.ndim else 1).sqrt()
        return noise * real / (norm + 1e-12)

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        """A function from a teacher's output to the reference for this model's."""
        if teacher.task_info != self.card.task_info:
            raise MismatchError(
                f"teacher: its task is {teacher.task or 'unknown'} and the student's is "
                f"{self.card.task or 'unknown'}; give a teacher for the same task"
            )
        return lambda output: output

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        """Fields of `spec.previews.Previews` that show what a job changed."""
        return {}


def flatten(output: Any, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Each floating-point output as (N, values), and 1 where a value is not padding."""
    for leaf in leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            values, real = (
                x.reshape(len(batch), -1)
                if x.shape[:1] == (len(batch),)
                else x.reshape(1, -1).expand(len(batch), -1)
                for x in (leaf, _real(leaf, batch).expand_as(leaf))
            )
            yield values.where(real > 0, 0), real


def _real(output: Tensor, batch: Batch) -> Tensor:
    real = real_positions(batch.mask, output.shape, (SHAPE_BATCH, *output.shape[1:]))
    return output.new_ones(()) if real is None else real.to(output.dtype)
