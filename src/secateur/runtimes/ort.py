"""ONNX Runtime, and `model.onnx` as checked in it."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from weakref import WeakKeyDictionary

import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.export import ExportedProgram

from secateur.memory import release_memory
from secateur.model.inputs import Inputs
from secateur.model.module import Model
from secateur.model.quantization import checksum, without_rounding
from secateur.runtimes.base import Call, Runtime
from secateur.runtimes.checks import Expectation, exporting, for_inference
from secateur.runtimes.onnx_export import export_onnx, serialise, translate_onnx
from secateur.runtimes.pytorch import export_program
from secateur.runtimes.weight_types import narrow_weights, unrounded_file
from secateur.spec.errors import ExportError, MeterError
from secateur.spec.quantization import file_name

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
        if not can_run_on(self.target.device):
            provider = _PROVIDERS[self.target.device]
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
    return (quantized_file if model.quantization else onnx_file)(model, checked=checked)


def quantized_file(model: Model, *, checked: bool = True) -> bytes:
    """The ONNX file of the model's quantised graph, which is exported once and kept."""
    form = model.quantization
    assert form is not None
    if form.file is None:
        release_memory()
        with exporting(file_name(form.precision)):
            tensors = form.all_tensors(for_inference(model).tensors())
            proto = _rounding_graph(Model(form.graph, tensors, model.card), checked)
            form.file = serialise(narrow_weights(proto, form), model)
    return form.file


def _rounding_graph(model: Model, checked: bool) -> onnx.ModelProto:
    """One flipped rounding changes all after it, so the graph is compared with none in it."""

    def check(proto: onnx.ModelProto) -> onnx.ModelProto:
        if checked:
            exact = Model(without_rounding(model.graph), model.tensors(), model.card)
            Expectation(exact).check(load_onnx(unrounded_file(proto)))
        return proto

    with suppress(Exception):  # no rule, or a case that a rule does not foresee
        return check(translate_onnx(model))
    return check(export_onnx(export_program(model), model))


# A job times, weighs, checks and delivers the same file. Only the latest two are held.
_checked: WeakKeyDictionary[Model, tuple[object, bytes]] = WeakKeyDictionary()


def onnx_file(
    model: Model,
    *,
    checked: bool = True,
    name: str = "model.onnx",
    program: Callable[[], ExportedProgram] | None = None,
) -> bytes:
    """The float model's ONNX file. Unchecked, it takes a fraction of the time.

    An error calls it `name`. `program` gives the exported program, where the caller keeps one.
    """
    state = checksum(model.tensors().values()), model.card.model_dump(), model.graph
    if (known := _checked.get(model)) and known[0] == state:
        return known[1]
    release_memory()
    plain = in_float32(model)
    if not checked:
        with suppress(Exception):  # no rule: the checked way knows what to do
            return serialise(translate_onnx(plain), plain)
    with exporting(name):
        plain = for_inference(plain)
        file = _checked_onnx(plain, program or partial(export_program, plain))
    for older in [*_checked][:-1]:
        _checked.pop(older, None)
    _checked[model] = state, file
    return file


def in_float32(model: Model) -> Model:
    """Files hold float32, whatever `half()` or `double()` has made of the model."""
    types = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return model if types <= {torch.float32} else deepcopy(model).float()


def _checked_onnx(model: Model, program: Callable[[], ExportedProgram]) -> bytes:
    """By the quick translator where that gives the expected outputs, or else from the program."""
    if sum(tensor.nbytes for tensor in model.tensors().values()) > MAX_ONNX_BYTES:
        raise ExportError("one ONNX file holds at most 2 GB; use the .pt2")
    expectation = Expectation(model)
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
    release_memory()
    session = onnxruntime.InferenceSession(file, options, providers=[_PROVIDERS[device]])
    # It would keep the file for good, in case it has to fall back on another provider.
    session.disable_fallback()
    session._model_bytes = None
    if _PROVIDERS[device] not in session.get_providers():  # it falls back to the CPU by itself
        raise MeterError(
            f"target: ONNX Runtime could not load its {_PROVIDERS[device]}; install the CUDA and "
            'cuDNN libraries that this onnxruntime-gpu was built for, or write "runtime": "torch"'
        )
    return session


def feeds(session: onnxruntime.InferenceSession, inputs: Inputs) -> dict[str, object]:
    pairs = zip(session.get_inputs(), inputs, strict=True)
    return {given.name: tensor.cpu().contiguous().numpy() for given, tensor in pairs}


def can_run_on(device: str) -> bool:
    return _PROVIDERS[device] in onnxruntime.get_available_providers()


def load_onnx(
    file: bytes, *, widened: bool = False, device: str = "cpu"
) -> Callable[..., list[Tensor]]:
    """The file as a function that gives tensors on the CPU.

    `widened` gives the int8 results of a processor that does not saturate, on one that does.
    """
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(widened)))
    session = open_session(file, device=device, options=options)
    return lambda *inputs: [*map(torch.from_numpy, session.run(None, feeds(session, inputs)))]
