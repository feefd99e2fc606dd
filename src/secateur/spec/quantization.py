"""The `quantize` step."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from secateur.spec.base import StepRecord, StepSpec

INT8_FILE = "model.int8.onnx"


def _share_of_accuracy(drop: float) -> float:
    if not 0 <= drop < 1:
        example = f"{drop / 100:g} for {drop:g} points" if 1 < drop < 100 else "0.01 for one point"
        raise ValueError(f"a drop is a fraction, from 0 to below 1; write {example}")
    return drop


Drop = Annotated[float, Field(strict=True), AfterValidator(_share_of_accuracy)]


class Quantize(StepSpec):
    """Give the model a static int8 ONNX file. Its own weights stay float."""

    type: Literal["quantize"] = "quantize"
    images: int = Field(default=128, ge=1, le=1_000_000)
    """Training images to calibrate on."""
    exclude: tuple[str, ...] = ()
    """Leave the layers that match these patterns in float."""
    tolerance: Drop | None = 0.01
    """Leave the most sensitive layers in float until the expected drop is at most this."""

    learns: ClassVar[bool] = False

    @property
    def needs_data(self) -> bool:
        return True


class QuantizeResult(StepRecord):
    type: Literal["quantize"] = "quantize"
    int8_layers: int
    float_layers: tuple[str, ...]
    """Excluded, or too sensitive."""
    expected_drop: float
    """By the float model's own probabilities, on augmented training images. Not a score."""
    float_bytes: int
    int8_bytes: int
