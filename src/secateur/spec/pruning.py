"""The `prune` and `analyze` steps."""

from math import inf
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from secateur.spec.base import Record, Spec, StepRecord, StepSpec
from secateur.spec.speed import UNITS, Comparison, Metric
from secateur.spec.training import Distill, Epochs, TrainResult


def _remaining(share: float) -> float:
    if not 0 < share <= 1:
        example = f"{share / 100:g} for {share:g}%" if 1 < share <= 100 else "0.5 for half"
        raise ValueError(
            f"a budget is the fraction that may remain, above 0 and at most 1; write {example}"
        )
    return share


Remaining = Annotated[float, Field(strict=True, allow_inf_nan=True), AfterValidator(_remaining)]
Amount = Annotated[float, Field(strict=True, ge=1e-6, le=1e9)]
Align = Annotated[int, Field(ge=1, le=1024)] | Literal["auto"]
Passes = Annotated[int, Field(ge=0, le=100)]
Count = Annotated[int, Field(ge=0, le=10**9, strict=True)]
Widths = dict[str, Count | tuple[Count, ...]]


class Budget(Spec):
    """What may remain of the step's input model. Every limit given must hold."""

    macs: Remaining | None = None
    params: Remaining | None = None
    latency: Remaining | None = None
    energy: Remaining | None = None
    latency_ms: Amount | None = None
    """For one call on the target, with the target's batch."""
    energy_mj: Amount | None = None
    size: Remaining | None = None
    """Of the file that is deployed, as a fraction of the input's float ONNX."""
    size_mb: Amount | None = None
    """The same in millions of bytes."""

    @model_validator(mode="before")
    @classmethod
    def _needs_a_unit(cls, data: object) -> object:
        if isinstance(data, int | float):
            raise ValueError('a budget needs its unit; write {"macs": 0.5} for half the compute')
        return data

    @model_validator(mode="after")
    def _needs_a_limit(self) -> Self:
        if not self.limits():
            raise ValueError('a budget needs a limit; write {"macs": 0.5} for half the compute')
        return self

    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    @property
    def counted(self) -> dict[str, float]:
        """The limits that are counted in the graph."""
        return self.model_dump(include={"macs", "params"}, exclude_none=True)

    @property
    def limits_size(self) -> bool:
        return self.size is not None or self.size_mb is not None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """What has to be measured."""
        return tuple(metric for metric, unit in UNITS.items() if {metric, unit} & {*self.limits()})

    def share(self, metric: Metric, before: float) -> float:
        """The fraction that may remain of a model which costs `before`."""
        limits = self.limits()
        return min(limits.get(metric, inf), limits.get(UNITS[metric], inf) / before)


class Scope(StepSpec):
    """Which channels may go, and in what steps."""

    align: Align | None = None
    """Leave every pruned width a multiple of this, or with `auto` of what the target likes.

    By default `auto` where latency or energy counts, and otherwise 1.
    """
    include: tuple[str, ...] | None = None
    """Narrow only the outputs of layers that match these patterns."""
    exclude: tuple[str, ...] = ()
    """Keep every output channel of the layers that match these patterns."""


class Prune(Scope):
    """Remove channels until the budget holds."""

    type: Literal["prune"] = "prune"
    budget: Budget | None = None
    """Required, unless there are `widths` or the method is `dead`."""
    widths: Widths | None = None
    """In place of a budget: the output channels that stay, by layer pattern.

    Where a layer writes several groups of channels, a list may say how many stay of each.
    """
    method: Literal["refit", "magnitude", "taylor", "ecc", "dead"] | None = None
    """By default `refit` with data and `magnitude` without. `dead` cuts only unread channels."""
    images: int | None = Field(default=None, ge=1, le=1_000_000)
    """Training images to calibrate on. By default 1,024, and as few as 128 for a costly model."""
    passes: Passes | None = None
    """Over those images, to adjust a few layers at a time. By default 2, or 0 above 10^9 MACs."""
    epochs: Epochs | None = None
    """How long `ecc` trains, fine-tuning included."""
    during: Distill | None = None
    """The other options of that training."""

    learns: ClassVar[bool] = False

    @model_validator(mode="after")
    def _needs_a_goal(self) -> Self:
        if self.widths is not None and (self.budget or self.method in ("dead", "ecc")):
            raise ValueError(
                "widths fix the result, so they go with no budget, and not with the methods "
                "`dead` and `ecc`; leave one of them out"
            )
        if self.budget is None and self.widths is None and self.method != "dead":
            raise ValueError(
                'budget is missing; write "budget": {"macs": 0.5} for half the compute, '
                'or "method": "dead" to cut only the channels that nothing reads'
            )
        if self.budget is not None and self.method == "dead":
            raise ValueError(
                "the method `dead` takes no budget; the others also cut unread channels first"
            )
        return self

    @model_validator(mode="after")
    def _only_ecc_trains(self) -> Self:
        if self.method != "ecc" and (self.epochs or self.during):
            raise ValueError(
                "only the method `ecc` trains; to train after another, add a `distill` step"
            )
        if self.during and self.during.optimizer == "sgd":
            raise ValueError("during.optimizer: `ecc` scores by Adam's moments; use adam or adamw")
        return self

    @property
    def training(self) -> Distill | None:
        if self.method != "ecc":
            return None
        during = self.during or Distill()
        if self.epochs is None:
            return (
                during if during.minutes or during.steps else _lasting(during, during.epochs or 2)
            )
        return _lasting(during, self.epochs)

    @property
    def teacher(self) -> str | None:
        return self.during.teacher if self.during else None

    @property
    def needs_data(self) -> bool:
        return self.method in ("refit", "taylor", "ecc")

    @property
    def effort(self) -> float:
        return 0.5 + ((self.training and self.training.epochs) or 0)


def _lasting(training: Distill, epochs: float) -> Distill:
    return training.model_copy(update={"epochs": epochs, "minutes": None, "steps": None})


class Analyze(Scope):
    """Say what can be pruned and how far, without changing the model."""

    type: Literal["analyze"] = "analyze"

    changes_model: ClassVar[bool] = False


class Columns(Record):
    """A layer's columns: for each input channel, all the weights that read it."""

    width: int
    live: int
    """Columns whose squared norm is not zero."""
    min_norm: float
    """The least squared L2 norm."""
    mean_norm: float
    max_norm: float


class LayerReport(Record):
    name: str
    operator: str
    in_channels: int
    out_channels: int
    macs: int
    params: int
    columns: Columns


class GroupReport(Record):
    """Channels that several layers share, and that are cut in all of them or in none."""

    layers: tuple[str, ...]
    """The layers that write these channels."""
    readers: tuple[str, ...]
    width: int
    """Channels in the first of `layers`."""
    macs_share: float
    """The share of the model's MACs spent writing or reading them. Shares overlap."""
    params_share: float
    frozen: str | None = None
    """Why they cannot be cut, where they cannot."""


class AnalyzeResult(StepRecord):
    type: Literal["analyze"] = "analyze"
    layers: tuple[LayerReport, ...]
    groups: tuple[GroupReport, ...]
    frozen_macs: float
    """The share of MACs in layers that cannot be narrowed on either side."""
    smallest_budget: dict[str, float]
    """The least `macs` and `params` that `prune` can reach with the same options."""


class Width(Record):
    """A layer's output channels."""

    layer: str
    before: int
    after: int


class PruneResult(StepRecord):
    type: Literal["prune"] = "prune"
    method: str
    remaining: dict[str, float]
    """The fractions of `macs` and `params` that are left."""
    costs: tuple[Comparison, ...] = ()
    """Latency and energy before and after, where the budget names them."""
    align: int = 1
    training: TrainResult | None = None
    """Of the method `ecc`."""
    widths: tuple[Width, ...]
    frozen: tuple[GroupReport, ...]
    """The groups that were left whole, each with its reason."""
