"""How a model is loaded, and what must be known to use it."""

from collections import Counter
from math import prod
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from secateur.spec.base import Record, Spec
from secateur.spec.errors import InvalidRequestError

Task = Literal["classification", "segmentation"]

MAX_INPUT_VALUES = 2**26
MAX_CLASSES = 100_000


def _bounded(size: tuple[int, ...]) -> tuple[int, ...]:
    if prod(size) > MAX_INPUT_VALUES:
        raise ValueError(f"one input may hold at most {MAX_INPUT_VALUES:,} values")
    return size


InputSize = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    Field(min_length=1, max_length=5),
    AfterValidator(_bounded),
]
Means = Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], Field(min_length=1)]
Deviations = Annotated[
    tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], Field(min_length=1)
]
Names = Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_CLASSES)]


class ModelOptions(Spec):
    """The options of `load_model` and of a model upload."""

    architecture: str | None = Field(default=None, max_length=256)
    """`cifar_resnet56`, `torchvision:NAME`, `timm:NAME` and so on, for a file of weights alone."""
    pretrained: bool = False
    """Download the architecture's published weights."""
    input_size: InputSize | None = None
    """One input without its batch axis: [channels, height, width] for an image."""
    mean: Means | None = None
    """Subtracted from pixels in 0..1: one value, or one for each channel."""
    std: Deviations | None = None
    """What the pixels are then divided by."""
    classes: Names | None = None
    """A name for each output, in order."""
    num_classes: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    """The width of the head. By default the checkpoint's, or else the architecture's."""
    keep_classes: Names | None = None
    """Cut the head down to these classes, in this order."""
    class_offset: int | None = Field(default=None, ge=0, lt=MAX_CLASSES)
    """Outputs before the first real class: 1 for an ImageNet model with 1,001 outputs."""
    weights_key: str | None = None
    """Which weights to take from a checkpoint that holds several sets."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pretrained and self.architecture is None:
            raise ValueError('pretrained needs an architecture, such as "timm:resnet18.a1_in1k"')
        if repeated := [name for name, n in Counter(self.keep_classes or ()).items() if n > 1]:
            raise ValueError(f"keep_classes names {repeated[0]!r} twice; give each class once")
        return self

    def check_source(self, *, has_file: bool) -> None:
        """Refuse options that name no model, or two."""
        if has_file and self.pretrained:
            raise InvalidRequestError(
                "pretrained: give either a file of weights or pretrained=true, not both"
            )
        if not has_file and self.architecture is None:
            raise InvalidRequestError("architecture: give a model file, an architecture, or both")
        if not has_file and self.weights_key is not None:
            raise InvalidRequestError("weights_key: it applies only to a checkpoint file")


class Card(Record):
    """What travels with a model's graph and tensors, so that it can be used correctly."""

    input_size: InputSize
    """One input without its batch axis: (channels, height, width) for an image."""
    task: Task | None = None
    """None where the main output is neither class scores nor a map of them."""
    num_classes: int | None = None
    """The width of the main output."""
    classes: Names | None = None
    """A name for each output after the first `class_offset`."""
    class_offset: int = Field(default=0, ge=0)
    """Outputs before the first real class, such as the background of a 1,001-output model."""
    mean: Means | None = None
    """Subtracted from pixels in 0..1. None means that the model takes them as they are."""
    std: Deviations | None = None
    crop: float = Field(default=1.0, ge=0.1, le=2.0)
    """The share of the resized image's side that the centre crop keeps for scoring."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    architecture: str | None = None
    weights: Literal["given", "captured", "random", "derived"] = "given"
    """Uploaded, read or downloaded; taken from a live module; fresh; or made by a job."""
    notes: tuple[str, ...] = ()
    """What loading stripped, ignored or assumed."""
