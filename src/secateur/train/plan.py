"""A training step's options with every default filled in from the model and the data."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from secateur.context import Context
from secateur.data.image_shape import SMALL
from secateur.data.splicing import Splicer
from secateur.data.split import Split
from secateur.data.stream_split import StreamSplit
from secateur.evaluation.inference import positions
from secateur.model.module import Model
from secateur.spec.datasets import Augmentation
from secateur.spec.distortions import Augment
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card
from secateur.spec.training import Distill, Train, Training
from secateur.tasks import task_of
from secateur.train.hints import Hint
from secateur.train.losses import JointLoss

_RECOVERY_BATCH, _RECOVERY_STEPS = 32, 128  # its batch shrinks, down to 8, to get so many steps
_REPEATS = 3  # epochs, from which a recovery augments strongly
# A teacher can label any view, so a few images are made to go far (Beyer et al., 2022).
_STRONG = Augmentation(area=0.08, color=0.3)


class Hook:
    """How a method takes part in training. This one does nothing.

    With several devices each has a copy, so a hook must act on the weights alone.
    """

    def after_step(self, model: Model, optimizer: torch.optim.Optimizer, done: float) -> None:
        """Change the weights or the masks, with the share `done` of the steps taken.

        The masks are applied afterwards.
        """

    def settled(self, done: float) -> bool:
        """Whether the model has reached the method's goal, and so may be delivered."""
        return True

    def values(self) -> dict[str, float]:
        """What the method adds to the step's series."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs besides the weights and the masks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave."""


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """All that a device needs in order to take its part in each optimiser step."""

    options: Train | Distill
    split: Split
    card: Card
    seed: int
    teacher: Model | None
    loss: JointLoss
    hint: Hint | None
    hook: Hook
    step_size: int
    """Images in one optimiser step, over all devices and accumulated batches."""
    passes: int
    """The batches that make up a step."""
    iterations: int
    lr: float
    weight_decay: float
    augment: Augment
    recovery: bool
    """Whether the norms' statistics, the head and embedding tables stay, and dropout is off."""
    mixes: bool
    """Whether most batches are blended, by CutMix or mixup."""
    splicer: Splicer | None = None
    """For the teacher's share of the batches, since labels do not hold for spliced texts."""
    answers: dict[Any, Any] | None = None
    """The teacher's, by batch. Where there is this table, every epoch has the same batches."""

    @property
    def per_epoch(self) -> int:
        """Steps in an epoch. Images that would not fill a last one wait for another shuffle."""
        return len(self.split) // self.step_size

    @property
    def batch_size(self) -> int:
        return math.ceil(self.step_size / self.passes)

    @property
    def keeps_statistics(self) -> bool:
        """Statistics of a few augmented images do a sound model more harm than good."""
        return self.recovery or (self.hint is not None and self.hint.coarser)


def plan_training(
    model: Model,
    step: Train | Distill,
    context: Context,
    *,
    teacher: Model | None,
    teacher_weight: float,
    hook: Hook,
    damage: float | None,
    hint: Hint | None = None,
) -> TrainingPlan:
    """Fill in the defaults.

    `damage` is the share of answers that training has to change, or None from random weights.
    """
    feed = context.data
    split = feed.train.subset(step.images or len(feed.train), context.seed)
    batch_size = _batch_size(step, feed.card, len(split), context)
    epochs = step.epochs or (20 if damage is None else 2)
    loss = JointLoss(
        task_of(feed.card).for_training(step, split), teacher_weight, feed.objective.loss
    )
    recovery = isinstance(step, Distill) and bool(step.recovery)
    if hint and hint.coarser:
        damage = damage and 0.0  # its weights are sound, and no rate brings back lost pixels
    if (recovery or (hint and hint.coarser)) and not step.batch_size:
        views = step.steps * _RECOVERY_BATCH if step.steps else epochs * len(split)
        batch_size = recovery_batch(len(split), views, context)
    step_size = min(batch_size * step.accumulate, len(split))
    iterations = step.steps or max(1, round(epochs * (len(split) // step_size)))
    decay = {"adamw": 0.05, "adam": 0.0, "sgd": 5e-4 if damage is None else 1e-4}[step.optimizer]
    repeated = recovery and iterations * step_size >= _REPEATS * len(split)
    varied = repeated and step.augment is True and _bears_hard_crops(split, loss)
    streamed = isinstance(split, StreamSplit)  # its own transforms may change a sample each time
    augmented = streamed or step.mixup or (split.has_images and step.augment is not False)
    stale = recovery and loss.task.learnt_by_heart
    splicer = split.modality.splicer() if stale and step.augment is True else None
    answers = None
    if recovery and not (augmented or splicer):
        key = "answers", teacher, len(split), step_size, hint and hint.pooled
        answers = context.cache.memo(key)
    return TrainingPlan(
        options=step,
        split=split,
        card=feed.card,
        seed=context.seed,
        teacher=teacher if teacher_weight > 0 else None,
        loss=loss,
        hint=hint,
        hook=hook,
        step_size=step_size,
        passes=math.ceil(step_size / batch_size),
        iterations=iterations,
        lr=step.lr or _rate(model, step, step_size, damage, iterations if hint else 0),
        weight_decay=decay * (not recovery) if step.weight_decay is None else step.weight_decay,
        augment=_STRONG if varied else step.augment,
        recovery=recovery,
        mixes=varied and not step.mixup and len(feed.card.signature) == 1,
        splicer=splicer,
        answers=answers,
    )


def recovery_batch(images: int, views: float, context: Context) -> int:
    """With no batch statistics to estimate, a short run gains from more and smaller steps."""
    most = _RECOVERY_BATCH * (4 if context.device.type == "cuda" else 1)
    small = max(8, 2 * context.devices, min(most, int(views) // _RECOVERY_STEPS))
    return min(small, _batch_size(Training(), context.data.card, images, context))


def _bears_hard_crops(split: Split, loss: JointLoss) -> bool:
    """Whether these are images that may be cropped hard and blended. Small ones lose by it."""
    info = split.card.task_info
    numbers = info.numeric and info.learns and split.labelled
    large = split.has_images and positions(split.card) > SMALL
    return large and not (info.dense or numbers or loss.own)


def _rate(model: Model, step: Training, step_size: int, damage: float | None, hinted: int) -> float:
    """Default peak learning rate: full from scratch, otherwise scaled by `damage`.

    `hinted` counts the steps that match the teacher's features.
    """
    steadiness = math.sqrt(min(step_size, 256) / 64)  # a larger batch has a less noisy gradient
    if step.optimizer == "sgd":
        full = 0.05 * steadiness
    else:
        # Adam moves every weight alike, and the weights of a wider net are smaller.
        size = sum(parameter.numel() for parameter in model.parameters())
        full = min(1e-2, 3e-3 * steadiness * (1e6 / size) ** (1 / 3))
    least = 1 / 10 if isinstance(step, Distill) else 1 / 30  # a teacher holds the model in place
    least *= math.sqrt(max(1, hinted / 50))  # features hold it better, given the time to settle
    share = 1.0 if damage is None else min(max(2 * damage, least), 1 / 3)
    frozen_norms = any(name.endswith("running_var") for name in model.graph.roles)
    if frozen_norms and isinstance(step, Distill) and step.recovery:
        share *= 0.4  # no batch statistics take back what a step adds to every channel alike
    return float(f"{full * share:.1e}")


def _batch_size(step: Training, card: Card, images: int, context: Context) -> int:
    least = 2 * context.devices  # batch norm cannot train on one value
    if images < least:
        raise InvalidRequestError(
            f"dataset: training on {context.devices} device(s) needs at least {least} images, "
            f"and there are {images}"
        )
    if step.batch_size is not None and step.batch_size < context.devices:
        raise InvalidRequestError(
            f"batch_size: {step.batch_size} cannot be shared among {context.devices} devices; "
            "raise it or use fewer"
        )
    fitting = min(task_of(card).batch_size, 2**21 // positions(card), max(8, images // 16))
    return step.batch_size or max(least, 2 ** int(math.log2(max(fitting, 1))))
