"""The table of runtimes, with the facts about each that processes without torch need."""

from dataclasses import dataclass
from typing import Annotated

from secateur.spec.base import one_of


@dataclass(frozen=True)
class RuntimeInfo:
    implementation: str
    """Its `runtimes.base.Runtime` class, as `module:name`."""
    int8_devices: tuple[str, ...] = ()
    """The devices on which it runs an int8 ONNX file."""


RUNTIMES = {
    "onnxruntime": RuntimeInfo("secateur.runtimes.ort:OnnxRuntime", int8_devices=("cpu",)),
    "torch": RuntimeInfo("secateur.runtimes.pytorch:TorchRuntime"),
}

RuntimeName = Annotated[str, *one_of(RUNTIMES)]
