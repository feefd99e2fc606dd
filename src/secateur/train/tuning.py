"""Choosing the memory layout and the precision by timing a few steps of each.

Timings vary and the choice changes the weights, so it is stored, and later runs of the same graph
on the same hardware take it from there.
"""

import hashlib
import json
import platform
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

from secateur.data.batch import Batch
from secateur.evaluation.inference import positions
from secateur.model.module import Model
from secateur.model.products import cpu_has_bfloat16
from secateur.settings import read_settings
from secateur.span import Span
from secateur.spec.training import Layout, Precision
from secateur.train.learner import Learner, Mode
from secateur.train.plan import TrainingPlan

_FORMAT = 2
_LEAST_BATCHES = 32  # of those that are timed. A shorter run would not repay the timing
_ROUNDS = 3
_MARGIN = 1.15  # a plainer mode wins unless another is this much faster, so that noise rarely tells


def choose_mode(model: Model, plan: TrainingPlan, device: torch.device, span: Span) -> Mode:
    """The fastest way to train this model here, among those that the options allow."""
    modes = _candidates(plan, device)
    size = plan.step_size // plan.passes
    if device.type == "cpu":  # where a part of a batch of large images ranks the modes as well
        size = min(size, max(2, 2**18 // positions(plan.card)))
    if len(modes) == 1 or plan.iterations * plan.step_size < _LEAST_BATCHES * size:
        return modes[0]
    plan = replace(plan, step_size=size, passes=1, answers=None)
    path = read_settings().cache_root / "modes" / f"{_key(model, plan, modes, device)}.json"
    if stored := _read(path, modes):
        return stored
    seconds = _time_modes(model, plan, modes, device, span)
    fastest = next(mode for mode in seconds if seconds[mode] <= _MARGIN * min(seconds.values()))
    _write(path, fastest)
    return _read(path, modes) or fastest  # a job beside this one may have been first


def _candidates(plan: TrainingPlan, device: torch.device) -> list[Mode]:
    """From the plainest to the most exotic."""
    layouts: list[Layout] = ["contiguous"]
    if plan.options.layout != "auto":
        layouts = [plan.options.layout]
    elif plan.card.takes_images:
        layouts.append("channels_last")
    precisions: list[Precision] = ["float32"]
    if plan.options.precision != "auto":
        precisions = [plan.options.precision]
    elif device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        precisions.append("bfloat16" if native else "float16")
    elif cpu_has_bfloat16():
        precisions.append("bfloat16")
    return [Mode(layout, precision) for precision in precisions for layout in layouts]


def _time_modes(
    model: Model, plan: TrainingPlan, modes: list[Mode], device: torch.device, span: Span
) -> dict[Mode, float]:
    batch = next(iter(plan.split.batches(plan.step_size, seed=plan.seed, device=device)))
    seconds: dict[Mode, float] = {}
    plainest = 0.0  # the gradient's norm in the first mode
    for mode in modes:
        learner = Learner(model, plan, mode, device)
        try:
            terms = learner.backward(batch)  # also the warm-up
        except RuntimeError:
            if not seconds:
                raise
            continue  # some operator lacks this layout or this precision
        # oneDNN, for one, gives NaN for some dilated convolutions in channels-last bfloat16.
        # Under loss scaling the norm is scaled, and an overflow is routine.
        norm = learner.gradient_norm().item()
        sound = mode.precision == "float16" or plainest / 3 <= norm <= plainest * 3
        if not seconds:
            plainest = norm
        elif not (sound and terms.isfinite().all()):
            continue
        for _ in range(_ROUNDS):
            span.report(0)
            seconds[mode] = min(_time(learner, batch), seconds.get(mode, float("inf")))
            if seconds[mode] > 1.5 * min(seconds.values()):
                break
    return seconds


def _time(learner: Learner, batch: Batch) -> float:
    # On a CPU, the thread's own time: other load on the machine leaves that nearly alone.
    clock = time.thread_time if learner.device.type == "cpu" else time.perf_counter
    start = clock()
    learner.backward(batch).tolist()  # waits for a GPU to finish
    return clock() - start


def _key(model: Model, plan: TrainingPlan, modes: list[Mode], device: torch.device) -> str:
    graphs = [
        ([node.kind for node in net.graph.nodes], [t.shape for t in net.tensors().values()])
        for net in (model, plan.teacher)
        if net is not None
    ]
    work = (graphs, plan.card.input_size, plan.step_size, modes)
    return hashlib.sha256(repr((_FORMAT, work, _hardware(device))).encode()).hexdigest()[:32]


def _hardware(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.__version__, torch.cuda.get_device_name(device)
    name = platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        name = next(line for line in lines if line.startswith("model name"))
    return torch.__version__, name, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


def _read(path: Path, modes: list[Mode]) -> Mode | None:
    with suppress(OSError, ValueError):
        stored = json.loads(path.read_text())
        return next((mode for mode in modes if asdict(mode) == stored), None)
    return None


def _write(path: Path, mode: Mode) -> None:
    """Store a choice, whole, unless there is one. Without a cache, training still works."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent) as draft:
            json.dump(asdict(mode), draft)
            draft.flush()
            path.hardlink_to(draft.name)
