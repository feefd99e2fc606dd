"""The `profile` step."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from secateur.spec.base import Record, Spec, StepRecord, StepSpec
from secateur.spec.pruning import Align, Amount
from secateur.spec.speed import UNITS, Metric

LEAST_SAMPLES, MOST_SAMPLES = 8, 256

Source = Literal["measured", "kept", "supplied"]


class Reading(Spec):
    """What one sample model cost somewhere else."""

    sample: str = Field(max_length=64)
    """Its name, from a `profile` step with `export`."""
    latency_ms: Amount | None = None
    energy_mj: Amount | None = None


class Profile(StepSpec):
    """Fit a model of what each choice of widths costs."""

    type: Literal["profile"] = "profile"
    metric: Metric = "latency"
    """What to measure here. Supplied `readings` say for themselves what they hold."""
    samples: int = Field(default=24, ge=LEAST_SAMPLES, le=MOST_SAMPLES)
    """Models of random widths to measure or to export."""
    align: Align = "auto"
    """Their widths are multiples of this. For `export`, `auto` means 8."""
    refresh: bool = False
    """Measure again, even where a profile is kept."""
    export: bool = False
    """Measure nothing, and give the sample models to be measured elsewhere."""
    readings: tuple[Reading, ...] | None = Field(default=None, max_length=4 * MOST_SAMPLES)
    """Fit these. The job's later budgets then go by that fit, in place of this machine's meters."""

    changes_model: ClassVar[bool] = False

    @model_validator(mode="after")
    def _readings_suffice(self) -> Self:
        if self.readings is None:
            return self
        if self.export:
            raise ValueError(
                "give either `export` or `readings`: export first, in a job of its own"
            )
        for metric in self.supplied or ("latency",):
            if (count := len({name for name, _ in self.table(metric)})) < LEAST_SAMPLES:
                raise ValueError(
                    f"readings: {count} samples have a {UNITS[metric]}, and a fit needs at least "
                    f"{LEAST_SAMPLES}; measure more of the exported models"
                )
        return self

    @property
    def supplied(self) -> tuple[Metric, ...]:
        return tuple(metric for metric in UNITS if self.table(metric))

    def table(self, metric: Metric) -> list[tuple[str, float]]:
        """Each supplied reading of a metric, with its sample's name."""
        rows = ((row.sample, getattr(row, UNITS[metric])) for row in self.readings or ())
        return [(name, amount) for name, amount in rows if amount is not None]


class Sample(Record):
    name: str
    macs: int
    params: int
    model: str | None = None
    """Its id, where the service has stored it."""


class Prediction(Record):
    """One sample's cost, beside what fits that left it out expected."""

    sample: str
    cost: float
    predicted: float
    predicted_from_macs: float


class Fit(Record):
    """A cost model, and how well it predicts widths that it has not seen."""

    metric: Metric
    source: Source
    dense: float
    """The model's own cost by this fit, in milliseconds or millijoules."""
    error: float
    """The mean relative error over `predictions`."""
    macs_error: float
    """The same for the best straight line in MACs."""
    predictions: tuple[Prediction, ...]


class ProfileResult(StepRecord):
    type: Literal["profile"] = "profile"
    hardware: str | None
    """None where nothing was measured here."""
    align: int
    samples: tuple[Sample, ...]
    fits: tuple[Fit, ...]

    offers: ClassVar[str] = "samples"
