"""ONNX Runtime, and `model.onnx` as checked in it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.export import ExportedProgram

from secateur.model.inputs import Inputs
from secateur.model.module import Model
from secateur.runtimes.base import Call, Runtime
from secateur.runtimes.checks import Expectation, exporting, for_inference
from secateur.runtimes.onnx_export import export_onnx, serialise, translate_onnx
from secateur.runtimes.pytorch import export_program
from secateur.spec.errors import ExportError, MeterError

MAX_ONNX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_IDENTITY = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 20]> g (float[1] x) => (float[1] y) { y = Identity(x) }'
).SerializeToString()


class OnnxRuntime(Runtime):
    @property
    def version(self) -> str:
        return onnxruntime.__version__

    def check(self) -> None:
        super().check()
        if (
            provider := _PROVIDERS[self.target.device]
        ) not in onnxruntime.get_available_providers():
            raise MeterError(
                f"target: this ONNX Runtime has no {provider}; install onnxruntime-gpu in its "
                'place, or write "runtime": "torch"'
            )
        open_session(_IDENTITY, 1, self.target.device)  # a listed provider may still not load

    def compile(self, model: Model, *, checked: bool) -> bytes:
        return deployed_file(model, checked=checked)

    def load(self, artifact: bytes, inputs: Inputs) -> Call:
        session = open_session(artifact, self.target.threads, self.target.device)
        if self.target.device == "cpu":
            return partial(session.run, None, feeds(session, inputs))
        # Inputs and outputs stay on the GPU, as they do for torch, so that no copy is timed.
        binding = session.io_binding()
        for name, array in feeds(session, inputs).items():
            on_device = onnxruntime.OrtValue.ortvalue_from_numpy(array, self.target.device, 0)
            binding.bind_ortvalue_input(name, on_device)
        for output in session.get_outputs():
            binding.bind_output(output.name, self.target.device)

        def call() -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return call


def deployed_file(model: Model, *, checked: bool = True) -> bytes:
    """The ONNX file that is scored and timed: the quantised one, where there is one."""
    return model.int8 or onnx_file(model, checked=checked)


def onnx_file(model: Model, *, checked: bool = True) -> bytes:
    """The float model's ONNX file. Unchecked, it takes a fraction of the time."""
    if not checked:
        with suppress(Exception):  # no rule: the checked way knows what to do
            return serialise(translate_onnx(model), model)
    with exporting("model.onnx"):
        return checked_onnx(
            model := for_inference(model), Expectation(model), partial(export_program, model)
        )


def checked_onnx(
    model: Model, expectation: Expectation, program: Callable[[], ExportedProgram]
) -> bytes:
    """By the quick translator where that gives the expected outputs, or else from the program."""
    if sum(tensor.nbytes for tensor in model.tensors().values()) > MAX_ONNX_BYTES:
        raise ExportError("one ONNX file holds at most 2 GB; use the .pt2")
    try:
        expectation.check(load_onnx(file := serialise(translate_onnx(model), model)))
    except Exception:  # no rule, or a case that a rule does not foresee
        expectation.check(load_onnx(file := serialise(export_onnx(program(), model), model)))
    return file


def open_session(
    file: bytes,
    threads: int | None = None,
    device: str = "cpu",
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """With as many threads as torch has, unless told."""
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # failures are raised; they need not be printed as well
    # An idle session's threads would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options, providers=[_PROVIDERS[device]])
    if _PROVIDERS[device] not in session.get_providers():  # it falls back to the CPU by itself
        raise MeterError(
            f"target: ONNX Runtime could not load its {_PROVIDERS[device]}; install the CUDA and "
            'cuDNN libraries that this onnxruntime-gpu was built for, or write "runtime": "torch"'
        )
    return session


def feeds(session: onnxruntime.InferenceSession, inputs: Inputs) -> dict[str, object]:
    pairs = zip(session.get_inputs(), inputs, strict=True)
    return {given.name: tensor.cpu().contiguous().numpy() for given, tensor in pairs}


def load_onnx(file: bytes) -> Callable[..., list[Tensor]]:
    """The file as a function of tensors, on the CPU."""
    session = open_session(file)
    return lambda *inputs: [*map(torch.from_numpy, session.run(None, feeds(session, inputs)))]
