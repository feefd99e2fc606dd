"""The `decompose` step."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secateur.spec.base import Record, StepRecord, StepSpec
from secateur.spec.pruning import Align, Budget, Passes
from secateur.spec.speed import Comparison

Method = Literal["tucker", "cp", "svd"]
Rank = Annotated[int, Field(ge=1, le=1_000_000, strict=True)]


class Decompose(StepSpec):
    """Replace convolutions and linears with thinner factors."""

    type: Literal["decompose"] = "decompose"
    budget: Budget | None = None
    ranks: dict[str, Rank | tuple[Rank, Rank]] | None = Field(default=None, min_length=1)
    """In place of a budget: a rank for each layer pattern, or Tucker's [inputs, outputs]."""
    method: Method = "tucker"
    """For convolutions with a kernel. Linears and 1x1 convolutions always take SVD."""
    align: Align | None = None
    """Make ranks multiples of this. By default `auto` for latency and energy, and otherwise 1."""
    include: tuple[str, ...] | None = None
    """Decompose only the layers that match these patterns."""
    exclude: tuple[str, ...] = ()
    images: int | None = Field(default=None, ge=1, le=1_000_000)
    """Training images to calibrate on, as for `prune`."""
    passes: Passes | None = None
    """Over those images, as for `prune`."""

    learns: ClassVar[bool] = False
    renames_layers: ClassVar[bool] = True

    @model_validator(mode="after")
    def _needs_one_goal(self) -> Self:
        if (self.budget is None) == (self.ranks is None):
            raise ValueError(
                'give either a budget, such as "budget": {"macs": 0.5}, or layers and their '
                'ranks, such as "ranks": {"layer3.*": 16}'
            )
        if self.method != "tucker" and any(type(r) is tuple for r in (self.ranks or {}).values()):
            raise ValueError(f"ranks: the method {self.method} takes one rank for each layer")
        return self


class Factored(Record):
    layer: str
    method: Method
    ranks: tuple[int, ...]
    factors: tuple[str, ...]
    """The layers that now stand in its place. The last one keeps its name."""
    error: float
    """The factors' relative error before refitting; with data, weighted by what matters there."""


class DecomposeResult(StepRecord):
    type: Literal["decompose"] = "decompose"
    remaining: dict[str, float]
    """The fractions of `macs` and `params` that are left."""
    costs: tuple[Comparison, ...] = ()
    """Latency and energy before and after, where the budget names them."""
    layers: tuple[Factored, ...]
    whole: dict[str, str]
    """The layers that were left whole, each with its reason."""
