"""Detecting this machine's CPU, memory, GPUs and energy meters, without torch."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from secateur.host import cpu_cores, cpu_name
from secateur.settings import read_settings
from secateur.spec.service import Gpu, Hardware

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def survey() -> Hardware:
    cards = _cards()
    gpus = visible([gpu for gpu, _ in cards], os.environ.get("CUDA_VISIBLE_DEVICES"))
    meters = {
        "latency": True,
        "nvml": any(metered for gpu, metered in cards if gpu in gpus),
        "rapl": os.access(read_settings().powercap_dir / "intel-rapl:0/energy_uj", os.R_OK),
    }
    return Hardware(
        cpu=cpu_name(),
        cores=cpu_cores(),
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


def _memory() -> int:
    """The machine's memory, or the container's where that is less."""
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
