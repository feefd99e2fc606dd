"""Where speed and energy are measured, and what a measurement says."""

from typing import Literal, Self

from pydantic import Field, model_validator

from secateur.spec.base import Record, Spec
from secateur.spec.runtimes import RUNTIMES, Precision, RuntimeName

Metric = Literal["latency", "energy"]

UNITS: dict[Metric, str] = {"latency": "latency_ms", "energy": "energy_mj"}
"""The name of each metric's absolute amount, in a budget, a reading and a result."""

ENERGY_METERS = (
    "Run on a Linux machine whose RAPL counters (/sys/class/powercap/intel-rapl:*/energy_uj) this "
    "user may read, or take an NVIDIA GPU from Volta on as the target, or measure the models of "
    'a `profile` step with "export": true yourself and supply its `readings`'
)
"""The ways to get one."""


class Target(Spec):
    """How speed is measured. It has no bearing on where the job computes."""

    runtime: RuntimeName = "onnxruntime"
    device: Literal["cpu", "cuda"] = "cpu"
    batch: int = Field(default=1, ge=1, le=4096)
    threads: int = Field(default=1, ge=1, le=1024)
    length: int | None = Field(default=None, ge=1, le=65_536)
    """The tokens that a text model's speed is measured at. By default the model's own."""
    processor: Literal["any", "x86-vnni", "arm"] = "any"
    """Where an int8 file will run. For `any`, weights keep to 7 bits, as older x86 needs."""

    @model_validator(mode="after")
    def _runtime_has_the_device(self) -> Self:
        if self.device not in (devices := RUNTIMES[self.runtime].precisions):
            raise ValueError(
                f"{self.runtime} does not run on {self.device}; write "
                f'"device": "{next(iter(devices))}", or "runtime": "onnxruntime"'
            )
        return self

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The quantised files that it runs."""
        return RUNTIMES[self.runtime].precisions[self.device]

    @property
    def from_config(self) -> bool:
        return RUNTIMES[self.runtime].from_config

    @property
    def runs_int8(self) -> bool:
        return "int8" in self.precisions


class Comparison(Record):
    """The cost of one call of two models that took turns: milliseconds, or millijoules."""

    metric: Metric
    before: float
    """The median over rounds."""
    after: float
    """`before` times `ratio`, which other load on the machine disturbs less than a median."""
    before_spread: float
    """The interquartile range over rounds."""
    after_spread: float
    ratio: float
    """The median, over rounds, of the cost after divided by the cost before."""
    error: float
    """Half the width of the ratio's 95% interval, as a share of the ratio."""
    rounds: int
    measured: bool = True
    """False for an estimate from supplied readings, which has no rounds and no spread."""


class Speed(Record):
    """A job's result against its input, as measured on the target."""

    target: Target
    hardware: str
    runtime: str
    """With its version."""
    speedup: float
    """How many times as fast the result is."""
    latency: Comparison
    energy: Comparison | None = None
    """Where a budget of the job names energy and the machine has a meter."""
