"""What a report or a page shows beyond a job's outcome, and only a process with torch can make.

The service stores these, so a change must still read the earlier formats.
"""

from typing import Annotated, Literal

from pydantic import Field

from secateur.spec.base import Record
from secateur.spec.models import Card

Picture = Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,")]


class Layer(Record):
    """A convolution or a linear."""

    name: str
    kind: str
    width: int
    params: int
    macs: int


class ClassChange(Record):
    """One class's score before and after."""

    name: str
    support: int
    before: float
    after: float


class ChangedAnswer(Record):
    picture: Picture | None = None
    text: str | None = None
    """The input, where it is no image."""
    label: str | None
    before: str
    after: str


class Overlay(Record):
    """One image, with its label and both models' outputs as pictures."""

    picture: Picture
    label: Picture | None
    before: Picture
    after: Picture


class Swatch(Record):
    name: str
    color: str


class Strip(Record):
    """Some of a dataset's images: of one class, where they have classes."""

    name: str | None
    pictures: tuple[Picture, ...]


class SampleText(Record):
    text: str
    """A pair's two are joined by a bar."""
    label: str | None = None


class Previews(Record):
    format: Literal[1] = 1
    card: Card | None = None
    layers: tuple[Layer, ...] = ()
    layers_before: tuple[Layer, ...] = ()
    class_score: str | None = None
    """What `classes` measures. Where left out, IoU for masks and otherwise recall."""
    classes: tuple[ClassChange, ...] = ()
    """Those that lost most, first."""
    changes: tuple[ChangedAnswer, ...] = ()
    overlays: tuple[Overlay, ...] = ()
    legend: tuple[Swatch, ...] = ()
    strips: tuple[Strip, ...] = ()
    texts: tuple[SampleText, ...] = ()
