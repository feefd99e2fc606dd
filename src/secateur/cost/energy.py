"""Energy counters: RAPL for a CPU, NVML for a GPU. Both count the whole device, idle power too."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pynvml
import torch

from secateur.runtimes.base import Call
from secateur.settings import read_settings
from secateur.spec.errors import MeterError
from secateur.spec.speed import ENERGY_METERS, Target

Counter = Callable[[], float]
"""Millijoules since some moment in the past."""


def open_counter(target: Target) -> AbstractContextManager[Counter]:
    if target.device == "cuda":
        return nvml(f"GPU-{torch.cuda.get_device_properties().uuid}")
    return rapl(read_settings().powercap_dir)


def millijoules(counter: Counter, seconds: float, call: Call) -> float:
    """For one call. Counters move in ticks of up to 0.1 s, so a window holds many calls."""
    call()
    start, deadline, calls = counter(), time.perf_counter() + seconds, 0
    while not calls or time.perf_counter() < deadline:
        call()
        calls += 1
    if (spent := counter() - start) <= 0:
        raise _missing("its counter stands still, as in most virtual machines")
    return spent / calls


@contextmanager
def rapl(folder: Path) -> Iterator[Counter]:
    try:
        # Other zones lie within a package, or hold one, and would count it twice.
        zones = [
            _Zone(path)
            for path in sorted(folder.glob("intel-rapl:*"))
            if (path / "name").read_text().startswith(("package", "dram"))
        ]
    except (OSError, ValueError) as error:
        raise _missing(f"RAPL's counters cannot be read ({error})") from None
    if not zones:
        raise _missing(f"there are no RAPL counters in {folder}")
    yield lambda: sum(zone.microjoules() for zone in zones) / 1e3


class _Zone:
    """One RAPL counter. It wraps after some minutes, so it must be read more often than that."""

    def __init__(self, path: Path) -> None:
        self._file = path / "energy_uj"
        self._range = int((path / "max_energy_range_uj").read_text())
        self._last, self._total = int(self._file.read_text()), 0

    def microjoules(self) -> int:
        now = int(self._file.read_text())
        self._total += now - self._last + self._range * (now < self._last)
        self._last = now
        return self._total


@contextmanager
def nvml(uuid: str) -> Iterator[Counter]:
    """By UUID, since NVML numbers the GPUs otherwise than CUDA does."""
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
            yield lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise _missing(f"NVML gives no energy for this GPU ({error})") from None


def _missing(why: str) -> MeterError:
    return MeterError(f"there is no energy meter: {why}. {ENERGY_METERS}")
