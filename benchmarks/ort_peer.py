"""ONNX Runtime's own quantisers, by channel and with weights that are safe on any x86."""

from collections.abc import Iterable
from pathlib import Path

from onnxruntime import quantization as ort

PRODUCTS = ["Conv", "MatMul", "Gemm"]
RANGES = {
    "minmax": (ort.CalibrationMethod.MinMax, {}),
    "average": (ort.CalibrationMethod.MinMax, {"CalibMovingAverage": True}),
    "percentile": (ort.CalibrationMethod.Percentile, {}),
}


def dynamic(source: Path, result: Path) -> Path:
    """Matrix products only: its dynamic convolutions are slower than float ones."""
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    ort.quantize_dynamic(source, result, **options)
    return result


def static(
    source: Path, result: Path, feeds: Iterable[dict], ranges: str, kinds: list[str] | None = None
) -> Path:
    remaining, (method, extra) = iter(feeds), RANGES[ranges]

    class Reader(ort.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(remaining, None)

    ort.quant_pre_process(source, result, skip_symbolic_shape=True)
    ort.quantize_static(
        result,
        result,
        Reader(),
        op_types_to_quantize=kinds,
        per_channel=True,
        reduce_range=True,
        activation_type=ort.QuantType.QUInt8,
        calibrate_method=method,
        extra_options=extra,
    )
    return result
