"""The steps that train, and the options that they share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from secateur.spec.base import Record, Spec, StepRecord, StepSpec
from secateur.spec.distortions import Augment

Optimizer = Literal["adamw", "adam", "sgd"]
Precision = Literal["float32", "bfloat16", "float16"]
Layout = Literal["contiguous", "channels_last"]
Criterion = Literal["score", "divergence"]

Epochs = Annotated[float, Field(gt=0, le=100_000)]
Factor = Annotated[float, Field(ge=0, le=1e30)]


class Freeze(Spec):
    """The first layers of the model, held still with their batch-norm statistics."""

    through: str
    """A layer pattern. Every layer up to and including its last match is frozen."""
    steps: int | None = Field(default=None, ge=1)
    """Release them after this many optimiser steps. By default they stay frozen."""


class Training(StepSpec):
    """Options of every step that trains. Those left out are chosen from the model and the data."""

    epochs: Epochs | None = None
    """Passes over the samples; may be a fraction. By default 20 from random weights, else 2."""
    minutes: float | None = Field(default=None, gt=0, le=100_000)
    """In place of `epochs`: about how long to train. The plan holds the `steps` that it came to."""
    steps: int | None = Field(default=None, ge=1, le=10**9)
    """In place of `epochs`: optimiser steps. With `minutes`, the most that are taken."""
    images: int | None = Field(default=None, ge=2)
    """Train on a seeded subset of this many samples."""
    batch_size: int | None = Field(default=None, ge=1, le=65_536)
    """Samples in one batch, over all devices."""
    accumulate: int = Field(default=1, ge=1, le=4096)
    """Batches whose gradients make one optimiser step."""

    optimizer: Optimizer = "adamw"
    lr: float | None = Field(default=None, gt=0, le=1e30)
    """The peak learning rate."""
    layer_lr: dict[str, Factor] = Field(default_factory=dict)
    """Peak rates by layer pattern, in place of `lr`. The last pattern that matches wins."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    weight_decay: Factor | None = None
    """Applies to weights of two or more dimensions."""
    clip_grad_norm: float | None = Field(default=None, gt=0)
    """Clip the gradient's global norm to this."""
    freeze: Freeze | None = None

    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The share of the run over which the rate rises from zero."""
    milestones: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.5, 0.75)
    """The shares of the run at which the `step` schedule multiplies the rate by `gamma`."""
    gamma: float = Field(default=0.1, gt=0, le=1)

    augment: Augment = True
    dropout: bool | None = None
    """Whether the model's dropout layers are on. By default they are, except in a `recovery`."""
    mixup: float = Field(default=0, ge=0, le=100)
    """The alpha of mixup's Beta distribution; 0 is off."""
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    class_weights: Literal["auto", "none"] | tuple[Factor, ...] | dict[str, Factor] | None = None
    """One for each class, or by name, or `auto` for 1 / ln(1.02 + frequency).

    By default `auto` for segmentation and `none` for classification.
    """
    precision: Precision | Literal["auto"] = "auto"
    """Of the forward pass; weights stay float32. `float16` comes with loss scaling."""
    layout: Layout | Literal["auto"] = "auto"
    """Of images in memory. `auto`, as for `precision`, finds the fastest by timing."""

    keep: Literal["best", "last"] = "best"
    """Which epoch to deliver. `best` is judged on the holdout."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many epochs with no gain on the holdout."""
    checkpoint_every: Epochs | None = None
    """Keep a copy of the model every so many epochs; may be a fraction."""

    @model_validator(mode="after")
    def _decay_needs_its_schedule(self) -> Self:
        for name in ("milestones", "gamma"):
            if (
                self.schedule != "step"
                and getattr(self, name) != Training.model_fields[name].default
            ):
                raise ValueError(f'{name} belongs to the step schedule; add "schedule": "step"')
        return self

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs and (self.minutes or self.steps):
            raise ValueError("`minutes` and `steps` stand in place of `epochs`; leave one out")
        return self

    @property
    def training(self) -> Self:
        return self

    @property
    def effort(self) -> float:
        return self.epochs or 2

    @property
    def needs_data(self) -> bool:
        return True


class Train(Training):
    """Train or fine-tune on labels."""

    type: Literal["train"] = "train"

    @property
    def compresses(self) -> bool:
        return False

    @property
    def relearns(self) -> bool:
        return True


class Distill(Training):
    """Train against a teacher's outputs, and on labels where there are some."""

    type: Literal["distill"] = "distill"
    teacher: str | None = Field(default=None, min_length=1)
    """A stored model. By default the job's input model, or the one it was compressed from."""
    teacher_weight: float | None = Field(default=None, ge=0, le=1)
    """The teacher term's share of the loss. By default 0.9, or 1 without labels."""
    loss: Literal["kl", "mse"] = "kl"
    """The teacher term: KL divergence at `temperature`, or the squared difference of logits."""
    temperature: float | None = Field(default=None, ge=0.01, le=1000)
    """By default 4, or 2 in a `recovery` at the teacher's resolution."""
    feature_weight: float | None = Field(default=None, ge=0, le=10_000)
    """The weight of matching the teacher's last feature map. By default 80, or 5 in a
    `recovery` at the teacher's resolution."""
    recovery: bool | None = None
    """Train gently, as suits a compressed copy of the teacher. By default where it is one."""

    @property
    def relearns(self) -> bool:
        return self.teacher is not None


class Review(Record):
    """How the model did on the holdout at one moment of training."""

    iteration: int
    metric: str | None = None
    """The job's own `metric`, if it has one. It then chooses the best epoch."""
    score: float | None = None
    """By that metric, or else by the task's own."""
    loss: float | None = None
    divergence: float | None = None
    """The task's mean divergence from the teacher, or from the uncompressed model."""
    agreement: float | None = None
    """The share of images or pixels given the same class as by that model."""


class TrainResult(StepRecord):
    type: Literal["train", "distill"]
    epochs: float
    """Passes made, which early stopping may leave below those asked for."""
    iterations: int
    """Optimiser steps taken."""
    stopped_early: bool
    loss: float
    """The last value of the `loss` series."""
    chosen_by: Criterion | None
    """What chose the delivered weights; None where they are simply the last."""
    start: Review | None
    """The holdout before training."""
    kept: Review | None
    """The holdout for the delivered weights."""
    images: int
    batch_size: int
    """Samples in one pass, which is less than was asked for if memory ran out."""
    accumulate: int
    lr: float
    weight_decay: float
    precision: Precision
    layout: Layout
    teacher: str | None = None
    """The name that was given, or `input`, `ancestor` or `itself`."""
    teacher_weight: float = 0.0
    recovery: bool = False
