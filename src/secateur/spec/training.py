"""The steps that train, and the options that they share."""

from typing import Literal

from secateur.spec.base import StepRecord, StepSpec


class Training(StepSpec):
    """Options of every step that trains."""

    epochs: float = 1

    @property
    def needs_data(self) -> bool:
        return True


class Train(Training):
    """Train or fine-tune on labels."""

    type: Literal["train"] = "train"


class Distill(Training):
    """Train against a teacher's outputs."""

    type: Literal["distill"] = "distill"
    teacher: str | None = None


class TrainResult(StepRecord):
    type: Literal["train", "distill"]
