"""Measuring how much faster one ONNX file is than another."""

import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from secateur.spec.base import Record
from secateur.spec.errors import InvalidRequestError
from secateur.spec.jobs import Target

_MIN_ROUNDS = 15


class Latency(Record):
    before_ms: float
    after_ms: float
    ratio: float
    """The median, over rounds, of the time after divided by the time before."""
    spread: float
    """The interquartile range of that ratio."""
    hardware: str


def compare_onnx(before: Path, after: Path, target: Target, seconds: float = 2.0) -> Latency:
    """Time both files in turns, so that other load on the machine slows both alike."""
    calls = [_onnx_call(before, target), _onnx_call(after, target)]
    for call in calls * 3:
        call()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_milliseconds(call) for call in calls])
    times = np.array(rounds)  # (rounds, 2)
    low, ratio, high = np.percentile(times[:, 1] / times[:, 0], [25, 50, 75])
    before_ms, after_ms = np.median(times, axis=0)
    return Latency(
        before_ms=before_ms, after_ms=after_ms, ratio=ratio, spread=high - low, hardware=cpu_name()
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _onnx_call(path: Path, target: Target) -> Callable[[], object]:
    if (target.runtime, target.device) != ("onnxruntime", "cpu"):
        raise InvalidRequestError("target: only ONNX Runtime on the CPU can be timed")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = target.threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    (given,) = session.get_inputs()
    inputs = np.random.default_rng(0).standard_normal((target.batch, *given.shape[1:]), np.float32)
    return partial(session.run, None, {given.name: inputs})


def _milliseconds(call: Callable[[], object]) -> float:
    call()  # the other model has just emptied the caches
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3
