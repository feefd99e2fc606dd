"""The table of runtimes, with the facts about each that processes without torch need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Literal

from secateur.spec.base import one_of

Precision = Literal["int8", "fp16", "int4"]


@dataclass(frozen=True)
class RuntimeInfo:
    implementation: str
    """Its `runtimes.base.Runtime` class, as `module:name`."""
    package: str | None = None
    """The module that has to be installed."""
    extra: str | None = None
    """The extra of Secateur that installs it, where it is optional."""
    precisions: Mapping[str, tuple[Precision, ...]] = field(
        default_factory=lambda: {"cpu": (), "cuda": ()}
    )
    """The devices that it runs on, each with the quantised files that it takes there."""
    loading: str = ""
    """Code that runs the ONNX file `{file}` on the dict `{inputs}`, and sets `outputs`."""

    @property
    def installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None


RUNTIMES = {
    "onnxruntime": RuntimeInfo(
        "secateur.runtimes.ort:OnnxRuntime",
        package="onnxruntime",
        precisions={"cpu": ("int8", "fp16", "int4"), "cuda": ("fp16", "int4")},
        loading=(
            'session = onnxruntime.InferenceSession("{file}")\n'
            "outputs = session.run(None, {inputs})[0]"
        ),
    ),
    "openvino": RuntimeInfo(
        "secateur.runtimes.openvino:OpenVino",
        package="openvino",
        extra="openvino",
        precisions={"cpu": ("int8", "fp16", "int4")},
        loading=(
            'model = openvino.Core().compile_model("{file}", "CPU", '
            '{{"INFERENCE_PRECISION_HINT": "f32"}})\noutputs = model({inputs})[0]'
        ),
    ),
    "torch": RuntimeInfo("secateur.runtimes.pytorch:TorchRuntime", package="torch"),
}

RuntimeName = Annotated[str, *one_of(RUNTIMES)]
