"""The `evaluate` step, and the measures that every job reports before and after."""

from typing import ClassVar, Literal

from pydantic import Field

from secateur.spec.base import Record, StepRecord, StepSpec
from secateur.spec.language import Throughput


class Evaluate(StepSpec):
    """Score the model."""

    type: Literal["evaluate"] = "evaluate"
    split: str | None = None
    """By default the one that the job's report is scored on."""
    images: int | None = Field(default=None, ge=1)
    """Score a seeded subset of this many images."""

    changes_model: ClassVar[bool] = False

    @property
    def needs_data(self) -> bool:
        return True


class Measures(Record):
    """A model's size and, where there are labelled images, its scores."""

    macs: int
    """Multiply-accumulates for one input. Zeros count like any other weight."""
    params: int
    file: str | None = None
    """The ONNX file to deploy, which the other figures describe, where the job compresses."""
    size_mb: float | None = None
    """Its size, in millions of bytes."""
    length: int | None = None
    """The tokens that `macs` and the latency are for, where the length is free."""
    sparsity: float = 0.0
    """The share of zeros in the weights of two or more dimensions."""
    split: str | None = None
    images: int | None = None
    metric: str | None = None
    """The name of the task's headline score, such as `top1` or `miou`."""
    score: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    """Every score of the task, by name."""
    against_input: bool = False
    """Whether `score` takes the input model's outputs for the truth, and not labels."""
    at_chance: bool = False
    """Whether `score` is no better than a model with no skill gets."""
    maybe_seen: bool = False
    """Whether the data had no test split, so that the model may have been trained on these."""
    drop: float | None = None
    """From the job's input model, in the units of `max_drop`."""
    drop_interval: tuple[float, float] | None = None
    """Its paired 95% interval."""
    expected_drop: float | None = None
    """With no labels: the accuracy lost, if the input model's probabilities are the truth."""
    output_error: float | None = None
    """RMS difference from the input model's outputs over their deviation; the worst of several."""
    top1: float | None = None
    top5: float | None = None
    miou: float | None = None
    pixel_accuracy: float | None = None
    loss: float | None = None
    """The task's plain loss, averaged over images or counted pixels."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `score`."""
    agreement: float | None = None
    """The share of images or pixels given the same class as by the job's input model."""
    latency_ms: float | None = None
    """One call on the target, where the job compresses. The outcome's `speed` says more."""
    latency_spread_ms: float | None = None
    """The interquartile range."""
    energy_mj: float | None = None
    throughput: Throughput | None = None
    """A language model's tokens a second, and its memory."""


class ClassScore(Record):
    """One class's scores. A ratio is None where there is nothing to take it over."""

    index: int
    """The model's output."""
    name: str
    support: int
    """Images, pixels or boxes with this label."""
    precision: float | None
    recall: float | None
    f1: float | None
    iou: float | None
    ap: float | None = None


class EvaluateResult(Measures, StepRecord):
    type: Literal["evaluate"] = "evaluate"
    per_class: tuple[ClassScore, ...] = ()
    """Every class; of more than 256, only those that occur as a label or a prediction."""
    confusion: tuple[tuple[int, ...], ...] | None = None
    """Counts by label (row) and prediction, ordered as `per_class`; for up to 1,024 classes."""
