"""The table of runtimes, with the facts about each that processes without torch need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from shutil import which
from typing import Annotated, Literal

from secateur.spec.base import one_of

Precision = Literal["int8", "fp16", "int4"]

INT4_RUNTIME = "1.23 or later"
"""The ONNX Runtime that an int4 file needs, for its casts from four bits."""


@dataclass(frozen=True)
class RuntimeInfo:
    implementation: str
    """Its `runtimes.base.Runtime` class, as `module:name`."""
    package: str | None = None
    """The module that has to be installed."""
    extra: str | None = None
    """The extra of Secateur that installs it, where it is optional."""
    program: str | None = None
    """The program that has to be on the path."""
    precisions: Mapping[str, tuple[Precision, ...]] = field(
        default_factory=lambda: {"cpu": (), "cuda": ()}
    )
    """The devices that it runs on, each with the quantised files that it takes there."""
    loading: Mapping[str, str] = field(default_factory=dict)
    """For each device, code that opens the ONNX file `{file}`. Empty if it reads none."""
    calling: str = ""
    """An expression for that file's outputs on the dict `inputs`."""
    for_int4: str = ""
    """The version that an int4 file needs, where older ones are in use."""
    from_config: bool = False
    """Whether it builds a model from a config of sizes, and so can load no other graph."""

    @property
    def installed(self) -> bool:
        has_package = self.package is None or find_spec(self.package) is not None
        return has_package and (self.program is None or which(self.program) is not None)


RUNTIMES = {
    "onnxruntime": RuntimeInfo(
        "secateur.runtimes.ort:OnnxRuntime",
        package="onnxruntime",
        precisions={"cpu": ("int8", "fp16", "int4"), "cuda": ("fp16", "int4")},
        loading={
            "cpu": "session = onnxruntime.InferenceSession({file})",
            "cuda": 'providers = ["CUDAExecutionProvider"]  # from onnxruntime-gpu\n'
            "session = onnxruntime.InferenceSession({file}, providers=providers)",
        },
        calling="session.run(None, inputs)",
        for_int4=INT4_RUNTIME,
    ),
    "openvino": RuntimeInfo(
        "secateur.runtimes.openvino:OpenVino",
        package="openvino",
        extra="openvino",
        precisions={"cpu": ("int8", "fp16", "int4")},
        loading={
            "cpu": 'model = openvino.Core().compile_model({file}, "CPU", '
            '{{"INFERENCE_PRECISION_HINT": "f32"}})'
        },
        calling="model(inputs)",
    ),
    "torch": RuntimeInfo("secateur.runtimes.pytorch:TorchRuntime", package="torch"),
    "transformers": RuntimeInfo(
        "secateur.native.stock_runtime:TransformersRuntime",
        package="transformers",
        from_config=True,
    ),
    "llama.cpp": RuntimeInfo(
        "secateur.language.runtimes:LlamaCpp",
        program="llama-server",
        precisions=dict.fromkeys(("cpu", "cuda"), ("int8", "fp16", "int4")),
    ),
}

RuntimeName = Annotated[str, *one_of(RUNTIMES)]
