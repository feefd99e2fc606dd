"""The `compress` step."""

from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from secateur.spec.base import Record, StepRecord
from secateur.spec.pruning import Budget, Scope
from secateur.spec.quantization import Drop
from secateur.spec.trials import CutKind, TrialLog


class Compress(Scope):
    """Search every kind of cut, int8 and distillation for the best model."""

    type: Literal["compress"] = "compress"
    budget: Budget | None = None
    """Find the most accurate model within this."""
    max_drop: Drop | None = None
    """Or the fastest that loses at most this much of the job's metric."""
    confidence: float | None = Field(default=None, ge=0.5, lt=1)
    """Hold the upper end of the drop's interval at this level to `max_drop`, such as 0.95."""
    minutes: float = Field(default=30, gt=0, le=100_000)
    """The time allowance. The search goes past it only for a simple trick that may do better."""
    cuts: tuple[CutKind, ...] | None = None
    """The kinds of cut that may be used. By default all that apply to the model."""
    crop: bool = False
    """Whether a lower resolution may come from cropping, which blinds the model to the edges."""
    int8: bool = True
    """Whether it may quantise: for speed to int8, or fp16 on a GPU, and for size to fewer bits."""
    epochs: float | None = Field(default=None, ge=0, le=100_000)
    """The most that one candidate is distilled for. By default as long as that pays."""
    images: int | None = Field(default=None, ge=1, le=1_000_000)
    """Training samples to calibrate on. By default as for `prune`."""
    continue_from: str | None = Field(default=None, min_length=1)
    """A finished search of the same model and data, to go on with: its job's id, or its folder."""
    workers: int = Field(default=1, ge=1, le=64)
    """On a service, how many workers may build its trials at once."""

    renames_layers: ClassVar[bool] = True

    @model_validator(mode="after")
    def _needs_one_goal(self) -> Self:
        if (self.budget is None) == (self.max_drop is None):
            raise ValueError(
                'give either "max_drop": 0.01, for the fastest model within one point of '
                'accuracy, or a budget such as "budget": {"latency": 0.5}'
            )
        if self.confidence is not None and self.max_drop is None:
            raise ValueError("confidence applies to max_drop; leave it out with a budget")
        return self

    @property
    def ruled_out(self) -> dict[CutKind, str]:
        """The kinds of cut that the options forbid, each with the reason."""
        reasons: dict[CutKind, str] = {}
        if self.include is not None or self.exclude:
            reason = "`include` or `exclude` protects some layers, and this would change them all"
            reasons |= {"resolution": reason, "tokens": reason}
        unlisted = [k for k in get_args(CutKind) if self.cuts is not None and k not in self.cuts]
        return reasons | dict.fromkeys(unlisted, "`cuts` leaves it out")

    @property
    def needs_data(self) -> bool:
        return True

    @property
    def effort(self) -> float:
        return 10.0


class Candidate(Record):
    """A model that the search made, as measured on the target and on the result's `split`."""

    recipe: tuple[str, ...]
    """What made it, in order: `resolution`, `blocks`, `prune`, `decompose`, `tokens`, `distill`,
    `quantize`."""
    plan: list[dict[str, Any]] = Field(default_factory=list)
    """The steps that make it from the search's input."""
    macs: int
    params: int
    latency_ms: float
    speedup: float
    score: float
    """By the job's metric; without labels, against the input model's answers."""
    drop: float
    """The input model's score, less this one's."""
    interval: tuple[float, float]
    """The paired confidence interval of `drop`."""
    divergence: float | None = None
    """From the input model's outputs, on training images that no repair has seen."""
    model: str | None = None
    """Its id, where the service has stored it."""


class CompressResult(StepRecord):
    type: Literal["compress"] = "compress"
    split: str
    """Where the candidates' scores are from."""
    images: int
    confidence: float
    """The level of the intervals."""
    chosen: Candidate
    frontier: tuple[Candidate, ...]
    """The chosen candidate, and a few that none beats in both speed and score; slowest first."""
    tried: tuple[Candidate, ...]
    """Every candidate, in the order of the search."""

    offers: ClassVar[str] = "frontier"
    savings: dict[str, float] = {}  # noqa: RUF012
    """Each kind's share of what the chosen model saves, summing to 1. `int8` counts as a kind."""
    savings_unit: str | None = None
    """What was saved: the budget's tightest unit, or `latency`."""
    changes: dict[str, str] = {}  # noqa: RUF012
    """What each of those kinds did to the model."""
    unused: dict[str, str] = {}  # noqa: RUF012
    """The other kinds of cut, each with the reason."""
    log: TrialLog | None = None
    """All that `continue_from` goes on from."""
