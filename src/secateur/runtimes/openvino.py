"""OpenVINO on the CPU, which reads the same ONNX files as ONNX Runtime."""

from functools import partial

import openvino

from secateur.model.inputs import Inputs
from secateur.model.module import Model
from secateur.runtimes.base import Call, Runtime
from secateur.runtimes.checks import exporting
from secateur.runtimes.ort import deployed_file


class OpenVino(Runtime):
    @property
    def version(self) -> str:
        return openvino.__version__.partition("-")[0]

    def compile(self, model: Model, *, checked: bool) -> bytes:
        return deployed_file(model, checked=checked)

    def load(self, artifact: bytes, inputs: Inputs) -> Call:
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.target.threads,
            # By default it takes bfloat16 where it can, and so computes what nobody has scored.
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        with exporting("a model for OpenVINO"):
            core = openvino.Core()
            # The free dimensions stay free, as they do for a user who just loads the file.
            compiled = core.compile_model(core.read_model(artifact), "CPU", options)
            arrays = [tensor.cpu().contiguous().numpy() for tensor in inputs]
            call = partial(compiled.create_infer_request().infer, arrays, share_inputs=True)
            call()  # kernels for these shapes are chosen now, or found to be missing
        return call
