"""Calling a model the way that its target will."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial

import numpy as np
import onnxruntime
import torch

from secateur.host import cpu_cores, cpu_name
from secateur.model.module import Model
from secateur.runtimes.export import onnx_bytes
from secateur.runtimes.onnx_export import export_program
from secateur.spec.errors import MeterError
from secateur.spec.speed import Target

Call = Callable[[], object]
"""Runs one batch, and returns when the device has finished."""

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def check_target(target: Target) -> None:
    """Refuse a target that this machine does not have."""
    if target.device == "cuda" and not torch.cuda.is_available():
        raise MeterError('target.device: this machine has no CUDA GPU; write "cpu"')
    provider = _PROVIDERS[target.device]
    if target.runtime == "onnxruntime" and provider not in onnxruntime.get_available_providers():
        raise MeterError(
            f"target: this ONNX Runtime has no {provider}; install onnxruntime-gpu in its place, "
            'or write "runtime": "torch"'
        )
    if target.threads > (cores := cpu_cores()):
        raise MeterError(
            f"target.threads: this machine has {cores} cores, so it cannot time {target.threads} "
            "threads; ask for fewer, or supply readings to a `profile` step"
        )


def hardware_name(target: Target) -> str:
    if target.device == "cuda":
        return torch.cuda.get_device_name()
    return cpu_name()


def runtime_name(target: Target) -> str:
    version = torch.__version__ if target.runtime == "torch" else onnxruntime.__version__
    return f"{target.runtime} {version}"


def prepare(model: Model, target: Target, *, rough: bool = False) -> Call:
    """The model's delivered file, loaded. `rough` spares the seconds that proving it takes."""
    if target.runtime == "onnxruntime":
        if rough and model.int8 is None:
            with suppress(Exception):  # a quick file that does not load: the checked way may do
                return _onnx_call(onnx_bytes(model, checked=False), target)
        return _onnx_call(model.int8 or onnx_bytes(model), target)
    module = deepcopy(model if rough else export_program(model).module()).to(target.device)
    inputs = model.example(target.batch).to(target.device)

    @torch.inference_mode()
    def call() -> None:
        module(inputs)
        if target.device == "cuda":
            torch.cuda.synchronize()

    return call


def _onnx_call(file: bytes, target: Target) -> Call:
    session = open_session(file, target.threads, target.device)
    (given,) = session.get_inputs()
    inputs = np.random.default_rng(0).standard_normal((target.batch, *given.shape[1:]), np.float32)
    return partial(session.run, None, {given.name: inputs})


def open_session(file: bytes, threads: int, device: str = "cpu") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised; they need not be printed as well
    # An idle session's threads would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options, providers=[_PROVIDERS[device]])


@contextmanager
def torch_threads(target: Target) -> Iterator[None]:
    """Torch's thread count belongs to the process, where ONNX Runtime's belongs to a session."""
    before = torch.get_num_threads()
    if target.runtime != "torch" or before == target.threads:
        yield
        return
    torch.set_num_threads(target.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
