"""A search's log: all that it has tried, as plain data. It is the search's whole state."""

from typing import Literal

from pydantic import Field

from secateur.spec.base import Plan, Record

CutKind = Literal["resolution", "blocks", "channels", "ranks", "tokens"]
"""In the order in which they are applied. A repair pairs positions, so tokens merge after it."""

REPAIRED: tuple[CutKind, ...] = ("blocks", "channels", "ranks")
"""The kinds that collect statistics and reconstruct, which takes most of a search's time."""

Rounding = Literal["int8", "int8 convolutions", "int8 but the sensitive layers", "fp16", "int4"]

Shares = dict[str, float]
"""By unit, such as `macs` or `latency`: the fraction of the input model's cost that is left."""


class Design(Record):
    """A model to try, in outline. The planner makes a plan of it."""

    levels: dict[CutKind, float] = Field(default_factory=dict)
    """For each cut, the share of the cost that it leaves by its own rough estimate."""
    land: bool = False
    """Whether the last cut is to go just as deep as the budget needs, whatever its level."""
    plain: bool = False
    """Whether it is what the cut's own step would make with every default."""
    crop: float = 0.0
    """How much of a lower resolution comes from cropping, from 0 to 1."""
    refined: bool = False
    """Whether the repairs go on to adjust a few layers at a time."""
    recovery: int = 0
    """The most samples that it is distilled on, repeats counted."""
    rounding: Rounding | None = None
    base: int | None = None
    """The place in the log of the trial whose shapes it keeps."""


class Stage(Record):
    """One cut of a trial, or its rounding."""

    kind: str
    shares: Shares
    """Of the model that is left after it."""


class Score(Record):
    """A model's score, beside the input model's on the same samples."""

    score: float
    drop: float
    interval: tuple[float, float]


class Trial(Record):
    asked: Design
    design: Design
    """As it came out: cuts go in steps, and a recovery ends when its time is up."""
    plan: Plan = ()
    stages: tuple[Stage, ...] = ()
    shares: Shares
    careful: bool = False
    """Whether the shares that have to be measured were, well enough to decide a budget."""
    seconds: float = 0.0
    """What it took to plan, build and measure."""
    divergence: float | None = None
    """From the input model, on the probe. None where it was timed, and not worth building."""
    expected_drop: float = 0.0
    """There too, if the input model's outputs were the truth."""
    scored: Score | None = None
    changes: dict[str, str] = Field(default_factory=dict)
    """What each stage did, in words."""
    weights: str | None = None
    """The model's fingerprint."""


class TrialLog(Record):
    inputs: dict[str, str] = Field(default_factory=dict)
    """Hashes of what the trials hold for: the model, the data, the seed and the target."""
    scoring: str = ""
    """What their scores hold for."""
    metric: str | None = None
    against_input: bool = False
    """Whether the scores are of likeness to the input model, and not by labels."""
    split: str | None = None
    samples: int | None = None
    """How many of that split the scores are from."""
    timed_on: str = ""
    """The processor, and any GPU, that the timings hold for."""
    budget: str = ""
    """What their last cuts were aimed at."""
    ceiling: float | None = None
    """The divergence that a drop allows at most, once the report's samples have refuted a trial."""
    trials: tuple[Trial, ...] = ()
    """The input model comes first."""
    ladders: dict[CutKind, tuple[float, ...]] = Field(default_factory=dict)
    """The levels that each kind offers, the mildest first."""
    inapplicable: dict[CutKind, str] = Field(default_factory=dict)
    """The kinds that the model does not allow, each with the reason."""
