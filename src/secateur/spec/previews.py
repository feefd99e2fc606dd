"""What a report or a page shows beyond a job's outcome, and only a process with torch can make.

The service stores these, so a change must still read the earlier formats.
"""

from typing import Annotated, Literal

from pydantic import Field

from secateur.spec.base import Record
from secateur.spec.language import Generation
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


class Wiring(Record):
    """What the report's code has to know, beyond the card, to give the answers that were scored."""

    batch: int = 1
    """The samples that one call has to be given."""
    output: int = 0
    """The place of the output that the answer is read from."""
    decided: bool = False
    """Whether that holds the answer itself, as after an ArgMax, and not scores."""
    channels_last: bool = False
    samples: Literal["pictures", "arrays", "texts", "queries"] | None = None
    """How they were given. None where the job had no data."""
    frame: tuple[int, int, int] | None = None
    """The channels, height and width that pictures were brought to."""
    array: tuple[int, ...] | None = None
    """The shape of one array, unless the arrays were the model's very inputs."""
    axes: tuple[int, ...] | None = None
    """The permutation that put its channels first."""
    fitted: bool = False
    """Whether pictures had the model's size already, or arrays were brought to it."""
    white: float | None = None
    """The value of white in arrays that were scaled, or in pictures of more than eight bits."""
    normalized: bool = False
    """Whether `mean` and `std` were left out."""


class Previews(Record):
    format: Literal[1] = 1
    card: Card | None = None
    wiring: Wiring = Wiring()
    layers: tuple[Layer, ...] = ()
    layers_before: tuple[Layer, ...] = ()
    class_score: str | None = None
    """What `classes` measures. Where left out, IoU for masks and otherwise recall."""
    classes: tuple[ClassChange, ...] = ()
    """Those that lost most, first."""
    changes: tuple[ChangedAnswer, ...] = ()
    about_changes: str | None = None
    """How they were chosen, where the task has a way of its own."""
    overlays: tuple[Overlay, ...] = ()
    legend: tuple[Swatch, ...] = ()
    strips: tuple[Strip, ...] = ()
    texts: tuple[SampleText, ...] = ()
    generations: tuple[Generation, ...] = ()
