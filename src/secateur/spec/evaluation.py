"""The `evaluate` step, and the measures that every job reports before and after."""

from typing import ClassVar, Literal

from secateur.spec.base import Record, StepRecord, StepSpec


class Evaluate(StepSpec):
    """Score the model."""

    type: Literal["evaluate"] = "evaluate"

    changes_model: ClassVar[bool] = False

    @property
    def needs_data(self) -> bool:
        return True


class Measures(Record):
    """A model's size and, where there are labelled images, its scores."""

    macs: int
    """Multiply-accumulates for one input."""
    params: int
    top1: float | None = None
    top5: float | None = None
    loss: float | None = None


class EvaluateResult(Measures, StepRecord):
    type: Literal["evaluate"] = "evaluate"
