"""How a dataset is loaded and augmented, and what it reports about itself."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from secateur.spec.base import Record, Seed, Spec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Names, Task

Source = Literal["mnist", "fashion_mnist", "svhn", "cifar10", "cifar100", "tiny_imagenet"]
Layout = Literal[
    "arrays", "idx", "cifar", "svhn", "tiny_imagenet", "cityscapes", "pairs", "masks", "csv",
    "coco", "yolo", "voc", "folders", "unlabelled", "text", "beir", "retrieval", "conll",
]  # fmt: skip
TEXT_LAYOUTS = "text", "beir", "conll"
Headings = Annotated[tuple[str, ...], Field(min_length=1)]
MaskValue = Annotated[int, Field(ge=0, lt=2**16)]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding; write one such as utf-8 or cp1251") from None
    return name


class DatasetOptions(Spec):
    """The options of `load_dataset` and of a dataset upload."""

    source: Source | None = None
    """A public dataset to download by name, where there is no file."""
    layout: Layout | None = None
    """How the files are arranged. By default it is recognised from them."""
    classes: Names | None = None
    """Names for labels that are numbers, from 0 up; or the order of labels that are names."""
    ignore_label: int | None = None
    """The label, or the value of mask pixels, that counts in neither losses nor scores."""
    mask_values: Annotated[tuple[MaskValue, ...], Field(min_length=1)] | None = None
    """The value that stands for each class in masks, such as [0, 255]. By default 0, 1, 2..."""
    label_column: str | Headings | None = None
    """The heading of the labels in a table, where it is not plain; or of several labels."""
    text_columns: Headings | None = None
    """The heading of the texts in a table, or the two of a pair."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """Of tables and texts, such as `cp1251`. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in tables, where their numbers could be read with either."""
    candidates: Annotated[int, Field(ge=2, le=1000)] | None = None
    """How many of BM25's best a reranker orders for each query. By default a table's own, or 20."""
    max_passages: Annotated[int, Field(ge=10)] | None = None
    """The most passages of a corpus that an embedder's queries search. By default 10,000."""
    pixel_max: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The value of white in arrays of images, to divide them by. By default floats stay."""
    normalized: bool | None = None
    """Whether float images are a model's inputs already. By default, if any value is negative."""
    test_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share held out for reports where there is no test or validation split."""
    balanced: bool = True
    """Whether held-out images keep each class's share, or are drawn at random."""
    seed: Seed = 0
    """Chooses the images held out for reports."""

    @field_validator("classes", "mask_values")
    @classmethod
    def _distinct(cls, values: tuple[object, ...] | None) -> tuple[object, ...] | None:
        if values and len(set(values)) < len(values):
            raise ValueError("each may be given only once")
        return values

    def check_source(self, *, has_file: bool) -> None:
        """Refuse options that name no dataset, or two."""
        if has_file == (self.source is not None):
            raise InvalidRequestError(
                "source: give either a dataset's files, or the name of one to download"
            )


class Augmentation(Spec):
    """Random changes to training images. What is left unset is chosen to suit the data."""

    flip: bool | None = None
    """Mirror half of the images, left to right."""
    shift: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """Move the image by up to this share of its side."""
    area: Annotated[float, Field(gt=0, le=1)] | None = None
    """Enlarge a random crop that keeps at least this share of the area. 1 turns cropping off."""
    color: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Change brightness, contrast and saturation by up to this share."""


class DatasetSummary(Record):
    """What was understood of a dataset."""

    task: Task | None
    """What the labels are for. None where there are none."""
    classes: tuple[str, ...]
    splits: dict[str, int]
    """The count of samples in each split."""
    layout: str | None = None
    shape: tuple[int, ...] | None = None
    """Of one sample, as (channels, height, width) for an image. None where sizes are mixed."""
    class_counts: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """For each labelled split, the images of each class; for masks, the pixels."""
    mean: tuple[float, ...] = ()
    """Per channel, with pixels in 0..1, estimated on a sample of the training split."""
    std: tuple[float, ...] = ()
    skipped: dict[str, int] = Field(default_factory=dict)
    """The count of files left out, by reason."""
    unreadable: tuple[str, ...] = ()
    """The first hundred images that could not be read, each with the reason."""
    unsplit: bool = False
    """Whether the scored samples were drawn from the training ones, and so may have been seen."""
    notes: tuple[str, ...] = ()
