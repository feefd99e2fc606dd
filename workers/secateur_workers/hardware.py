"""What this machine has to offer, found without torch."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from secateur.spec.service import Gpu, Hardware

_RAPL = Path("/sys/class/powercap/intel-rapl:0/energy_uj")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def survey() -> Hardware:
    cards = _cards()
    gpus = visible([gpu for gpu, _ in cards], os.environ.get("CUDA_VISIBLE_DEVICES"))
    meters = {
        "latency": True,
        "nvml": any(metered for gpu, metered in cards if gpu in gpus),
        "rapl": os.access(_RAPL, os.R_OK),
    }
    return Hardware(
        cpu=_cpu_name(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cpu_count(),
        memory_bytes=_memory(),
        gpus=gpus,
        meters=tuple(name for name, present in meters.items() if present),
    )


def visible(gpus: list[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` names. As in CUDA, a bad entry ends the list."""
    if setting is None:
        return tuple(gpus)
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        by_index = gpus[int(entry) :][:1] if entry.isdecimal() else []
        by_uuid = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(found := by_index + by_uuid) != 1:
            break
        chosen += found
    return tuple(dict.fromkeys(chosen))


def _cards() -> list[tuple[Gpu, bool]]:
    """Each GPU, and whether it counts energy."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _card(index: int) -> tuple[Gpu, bool]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory, metered = _memory(), False
    with suppress(pynvml.NVMLError):  # a GPU that shares the machine's memory has no figure
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    with suppress(pynvml.NVMLError):
        metered = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) >= 0
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(uuid=uuid, name=name, memory_bytes=memory), metered


def _cpu_count() -> int:
    return os.cpu_count() or 1


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _memory() -> int:
    """The machine's memory, or the container's where that is less."""
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
