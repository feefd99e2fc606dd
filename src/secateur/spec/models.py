"""How a model is loaded, and what must be known to use it."""

from typing import Literal

from secateur.spec.base import Record, Spec

Task = Literal["classification", "segmentation"]


class ModelOptions(Spec):
    """The options of `load_model` and of a model upload."""

    architecture: str | None = None
    """`cifar_resnet56`, `torchvision:NAME`, `timm:NAME` and so on, for a file of weights alone."""
    pretrained: bool = False
    """Download the architecture's published weights."""
    input_size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    classes: tuple[str, ...] | None = None
    num_classes: int | None = None
    keep_classes: tuple[str, ...] | None = None
    class_offset: int | None = None
    weights_key: str | None = None


class Card(Record):
    """What travels with a model's graph and tensors, so that it can be used correctly."""

    input_size: tuple[int, ...]
    """One input without its batch axis: (channels, height, width) for an image."""
    task: Task | None = None
    """None where the main output is neither class scores nor a map of them."""
    num_classes: int | None = None
    """The width of the main output."""
    classes: tuple[str, ...] | None = None
    """A name for each output after the first `class_offset`."""
    class_offset: int = 0
    """Outputs before the first real class, such as the background of a 1,001-output model."""
    mean: tuple[float, ...] | None = None
    """Subtracted from pixels in 0..1. None means that the model takes them as they are."""
    std: tuple[float, ...] | None = None
    crop: float = 1.0
    """The share of the resized image's side that the centre crop keeps for scoring."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    architecture: str | None = None
    weights: Literal["given", "random", "derived"] = "given"
    """Brought by the user or downloaded; freshly initialised; or made by a job."""
    notes: tuple[str, ...] = ()
    """What loading stripped, ignored or assumed."""
