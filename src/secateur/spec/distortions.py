"""The augmentations of the dataset condensation papers, which training can use too."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from secateur.spec.base import Spec
from secateur.spec.datasets import Augmentation

DsaOperation = Literal["color", "crop", "cutout", "flip", "scale", "rotate"]
DcOperation = Literal["crop", "scale", "rotate", "noise"]


class DsaAugmentation(Spec):
    """Differentiable augmentation, at the strengths of Zhao and Bilen (2021)."""

    type: Literal["dsa"]
    operations: Annotated[tuple[DsaOperation, ...], Field(min_length=1)] | None = None
    """By default all six; less `flip` where the classes are digits, letters or directions."""
    per_batch: Literal["one", "all"] = "one"
    """Whether a batch goes through one of the operations, chosen at random, or all in turn."""
    brightness: float = Field(default=1, ge=0, le=100)
    """The width of the range that is added, in standard deviations."""
    saturation: float = Field(default=2, ge=0, le=100)
    """Saturation is multiplied by a factor from 0 to this."""
    contrast: float = Field(default=0.5, ge=0, le=100)
    """Contrast is multiplied by a factor from this to this plus 1."""
    crop: float = Field(default=0.125, ge=0, le=0.5)
    """The furthest shift, as a share of the side."""
    cutout: float = Field(default=0.5, ge=0, le=1)
    """The side of the blanked rectangle, as a share of the image's."""
    scale: float = Field(default=1.2, ge=1, le=10)
    """Each axis is stretched or shrunk by up to this factor."""
    rotate: float = Field(default=15, ge=0, le=180)
    """In degrees, either way."""


class DcAugmentation(Spec):
    """The plain augmentation of Zhao, Mopuri and Bilen (2021): one operation for each image."""

    type: Literal["dc"]
    operations: tuple[DcOperation, ...] = Field(default=("crop", "scale", "rotate"), min_length=1)
    crop: int = Field(default=4, ge=0, le=1024)
    """The furthest shift, in pixels."""
    scale: float = Field(default=0.2, ge=0, lt=1)
    """Each axis is stretched or shrunk by up to this share."""
    rotate: float = Field(default=45, ge=0, le=180)
    """In degrees, either way."""
    noise: float = Field(default=0.001, ge=0, le=100)
    """In standard deviations."""


def _kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(value.get("type", "options"))
    return getattr(value, "type", "options" if isinstance(value, Augmentation) else "switch")


Augment = Annotated[
    Annotated[bool, Tag("switch")]
    | Annotated[Augmentation, Tag("options")]
    | Annotated[DsaAugmentation, Tag("dsa")]
    | Annotated[DcAugmentation, Tag("dc")],
    Discriminator(
        _kind,
        custom_error_type="augment_type",
        custom_error_message='`type` is "dsa" or "dc"; leave it out for the usual flips and crops',
    ),
]
"""Off, on, or on with options; or one of the published kinds."""
