"""The `quantize` step."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from secateur.spec.base import StepRecord, StepSpec
from secateur.spec.language import GgufType
from secateur.spec.runtimes import Precision
from secateur.spec.training import Distill, Train, TrainResult


def file_name(precision: Precision | None) -> str:
    """Of the ONNX file at that precision, or of the float one."""
    return f"model.{precision}.onnx" if precision else "model.onnx"


QUANTIZED_FILES: dict[str, Precision] = {file_name(each): each for each in get_args(Precision)}
INT8_FILE = file_name("int8")


def safety(*, saturates: bool) -> str:
    """On which processors a quantised file gives the answers that were scored."""
    if saturates:
        return (
            "The file is safe on ARM, and on x86 with VNNI (Intel from Cascade Lake and Alder "
            "Lake, AMD from Zen 4). On older x86 processors its sums overflow."
        )
    return "The file is safe on any processor."


def _share_of_accuracy(drop: float) -> float:
    if not 0 <= drop < 1:
        example = f"{drop / 100:g} for {drop:g} points" if 1 < drop < 100 else "0.01 for one point"
        raise ValueError(f"a drop is a fraction, from 0 to below 1; write {example}")
    return drop


Drop = Annotated[float, Field(strict=True), AfterValidator(_share_of_accuracy)]


class Quantize(StepSpec):
    """Give the model a file in int8, fp16 or int4: ONNX, or GGUF. Its own weights stay float."""

    type: Literal["quantize"] = "quantize"
    precision: Precision = "int8"
    """`int8` is for speed and size. `fp16` and `int4` are of the weights, and for size."""
    images: int = Field(default=128, ge=1, le=1_000_000)
    """Training images to calibrate on."""
    exclude: tuple[str, ...] = ()
    """Leave the layers that match these patterns in float."""
    spare: tuple[str, ...] = ()
    """Spare the layers that match these patterns: they stay float, or under int4 have 8 bits."""
    tolerance: Drop | None = 0.01
    """Spare the most sensitive layers until the expected drop is within this; `null` for none."""
    during: Distill | Train | None = None
    """A training step, to go on from the calibrated weights with simulated rounding."""
    types: dict[str, GgufType] = Field(default_factory=dict)
    """For a language model: GGUF types by layer pattern. The other layers follow `precision`."""

    learns: ClassVar[bool] = False

    @model_validator(mode="after")
    def _trains_integers(self) -> Self:
        if self.during and self.precision == "fp16":
            raise ValueError("during: fp16 loses too little to train for; leave `during` out")
        return self

    @property
    def training(self) -> Distill | Train | None:
        return self.during

    @property
    def effort(self) -> float:
        return super().effort + (self.during.effort if self.during else 0)

    @property
    def needs_data(self) -> bool:
        return self.precision != "fp16"


class QuantizeResult(StepRecord):
    type: Literal["quantize"] = "quantize"
    precision: Precision = "int8"
    layers: int | None = None
    """Those that are rounded, to any number of bits."""
    int8_layers: int
    """Under int4, those that were spared and have 8 bits."""
    float_layers: tuple[str, ...]
    """Excluded, or too sensitive."""
    types: dict[str, str] = Field(default_factory=dict)
    """For a language model, each layer's GGUF type."""
    macs_share: float | None = None
    """The share of the model's MACs that the rounded layers have."""
    expected_drop: float | None
    """By the float model's own probabilities, on augmented training images. Not a score.

    None with no data, or no `tolerance`.
    """
    float_bytes: int
    int8_bytes: int
    """The quantised file's, whatever its precision."""
    saturates: bool | None = None
    """Whether the file overflows on x86 processors without VNNI. None where that is unknown."""
    training: TrainResult | None = None

    @property
    def safety(self) -> str:
        return "" if self.saturates is None else safety(saturates=self.saturates)
