"""How a model is loaded, and what must be known to use it."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from secateur.spec.base import Record, Spec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.onnx_source import OnnxSource
from secateur.spec.pretrained import Pretrained
from secateur.spec.tasks import TASKS, Task, TaskInfo
from secateur.spec.text import TextCard

MAX_INPUT_VALUES = 2**26
MAX_CLASSES = 100_000
MAX_INPUTS = 32

INPUT = "input"
"""The name of a model's only input."""
BATCH = "batch"
UNNORMALISED = "No `mean` and `std` are known, so the model is given pixels from 0 to 1."
CARD_FILE = "card.json"
"""The name under which a .pt2 or an ONNX file carries the card."""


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
Resize = Literal["crop", "stretch", "letterbox"]
Crop = Annotated[float, Field(ge=0.1, le=2.0)]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
ChannelOrder = Literal["rgb", "bgr"]
Detections = Literal["yolov5", "yolov8", "yolo_end2end", "detr", "detr_sigmoid", "xyxy"]
PromptName = Literal["query", "document", "passage", "corpus"]
"""sentence-transformers takes the last two for `document`."""
Names = Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_CLASSES)]


class ModelOptions(Spec):
    """The options of `load_model` and of a model upload."""

    architecture: str | None = Field(default=None, max_length=256)
    """`cifar_resnet56`, `torchvision:NAME`, `timm:NAME` and so on, for a file of weights alone."""
    pretrained: bool = False
    """Download the architecture's published weights."""
    task: Task | None = None
    """What the outputs mean. By default it is inferred from their shape and the labels."""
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
    free_size: bool = False
    """Leave the height and the width free in every delivered file."""
    resize: Resize | None = None
    """How an image is brought to `input_size`."""
    crop: Crop | None = None
    """The share of the resized image's side that the centre crop keeps."""
    interpolation: Interpolation | None = None
    channel_order: ChannelOrder | None = None
    detections: Detections | None = None
    """The layout of a detector's outputs. By default it is inferred, where that is safe."""
    weights_key: str | None = None
    """Which weights to take from a checkpoint that holds several sets."""
    prompts: dict[PromptName, Annotated[str, Field(max_length=2**16)]] | None = None
    """What an embedder puts before each `query` and each `document`. By default the model's own."""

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


class Input(Record):
    """One of a model's inputs."""

    name: str = Field(pattern=r"^[A-Za-z]\w*$", max_length=128)
    dtype: Literal["float32", "int64", "int32", "bool"] = "float32"
    shape: tuple[int | Annotated[str, Field(pattern=r"^[a-z]\w*$", max_length=32)], ...]
    """Numbers, or the names of free dimensions. The first is `batch`."""
    values: tuple[int, int] | None = None
    """The least and the greatest whole number that is known to be valid."""
    vocabulary: int | None = None
    """The rows of the embedding table that it indexes, if it does."""
    mask: Literal["real", "padding"] | None = None
    """For a (batch, sequence) mask, which positions it marks with 1."""
    keyword: bool = False
    """Whether `model.pt2` takes it by name, as the source was given it."""


class Card(Record):
    """What travels with a model's graph and tensors, so that it can be used correctly."""

    input_size: InputSize
    """The main input without its batch axis: (channels, height, width) for an image."""
    inputs: tuple[Input, ...] = Field(default=(), max_length=MAX_INPUTS)
    """In the order of the call. Empty for one float input of `input_size`."""
    dims: dict[str, int] = Field(default_factory=dict)
    """The reference size of each free dimension but the batch. MACs and latency are for these."""
    size_step: int = Field(default=1, ge=1)
    """A free height or width may differ from its reference size by multiples of this."""
    task: Task | None = None
    """None where nothing is known of what the outputs mean."""
    task_guessed: bool = False
    """Whether the task comes from the graph alone. A dataset's labels may then change it."""
    activation: Literal["softmax", "sigmoid"] | None = None
    """What the main output ends in, where it holds probabilities and not logits."""
    num_classes: int | None = None
    """The width of the main output, where it scores classes."""
    classes: Names | None = None
    """A name for each output after the first `class_offset`."""
    class_offset: int = Field(default=0, ge=0)
    """Outputs before the first real class, such as the background of a 1,001-output model."""
    mean: Means | None = None
    """Subtracted from pixels in 0..1. None means that the model takes them as they are."""
    std: Deviations | None = None
    resize: Resize | None = None
    """By default `crop`, and `stretch` where the outputs keep the image's frame."""
    crop: Crop = 1.0
    """The share of the resized image's side that the centre crop keeps for scoring."""
    interpolation: Interpolation = "bilinear"
    channel_order: ChannelOrder = "rgb"
    processor: str | None = Field(default=None, max_length=2**16)
    """The JSON of an image processor of `transformers` that frames each image before `resize`.

    Only where no `resize` and `crop` give its pixels. It leaves their values as they are.
    """
    detections: Detections | None = None
    text: TextCard | None = None
    tokenizer: str | None = Field(default=None, exclude=True, repr=False)
    """The text of `tokenizer.json`. It is stored beside the card, which is shown everywhere."""
    pretrained: Pretrained | None = Field(default=None, exclude=True, repr=False)
    """The settings of a source from Hugging Face. They too are stored beside the card."""
    onnx: OnnxSource | None = None
    architecture: str | None = None
    weights: Literal["given", "captured", "random", "derived"] = "given"
    """Uploaded, read or downloaded; taken from a live module; fresh; or made by a job."""
    notes: tuple[str, ...] = ()
    """What loading stripped, ignored or assumed."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        for each in self.inputs:
            free = {size for size in each.shape[1:] if isinstance(size, str)}
            if each.shape[:1] != (BATCH,) or not free <= self.dims.keys():
                raise ValueError(f"the shape of {each.name} must be the batch, numbers and `dims`")
            if min(shape := self.shape_of(each, 1)) < 1 or len(_bounded(shape)) > 6:
                raise ValueError(f"the shape of {each.name} is empty or has too many axes")
        return self

    @property
    def signature(self) -> tuple[Input, ...]:
        """Every input, the implicit one too."""
        return self.inputs or (Input(name=INPUT, shape=(BATCH, *self.input_size)),)

    @property
    def main_input(self) -> int:
        """The place of the input that `input_size` describes: the image, or else the first."""
        sizes = [self.shape_of(each, 1)[1:] for each in self.signature]
        return sizes.index(self.input_size) if self.input_size in sizes else 0

    @property
    def modality(self) -> Literal["image", "text", "array"]:
        """What its main input is."""
        return "text" if self.text else "image" if len(self.input_size) == 3 else "array"

    @property
    def takes_images(self) -> bool:
        return self.modality == "image"

    @property
    def class_count(self) -> int:
        """The classes that can be named. One logit decides between two."""
        two = self.num_classes == 1 and self.task not in ("multilabel", "detection")
        return 2 if two else (self.num_classes or 0) - self.class_offset

    @property
    def task_info(self) -> TaskInfo:
        return TASKS[self.task or "outputs"]

    def shape_of(self, given: Input, batch: int, **dims: int) -> tuple[int, ...]:
        """An input's shape, with free dimensions at their reference size unless named."""
        sizes = self.dims | dims | {BATCH: batch}
        return tuple(sizes[size] if isinstance(size, str) else size for size in given.shape)

    def with_notes(self, notes: Iterable[str]) -> Self:
        return self.model_copy(update={"notes": tuple(dict.fromkeys([*self.notes, *notes]))})
