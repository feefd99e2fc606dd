"""What this machine has and can do: its CPU, GPUs, runtimes and energy meters. No torch.

A GPU counts only once a kernel has run on it, in a process of `probe`.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pynvml
from pydantic import Field

from secateur.host import cpu_cores, cpu_name
from secateur.settings import read_settings
from secateur.spec.base import Record
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.service import Gpu, Hardware

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROBE_SECONDS = 300


class Finding(Record):
    """What one process of `probe` found."""

    error: str | None = None
    gpus: tuple[Gpu, ...] = ()
    runtimes: dict[str, str] = Field(default_factory=dict)
    """The version of each that ran a model on the device."""
    metered: bool = False
    notes: tuple[str, ...] = ()
    """Why an installed runtime did not."""


class Inventory(Record):
    hardware: Hardware
    problems: tuple[str, ...]
    """Why a GPU, or a runtime on one, is left out."""


def survey() -> Inventory:
    seen, problems = _visible_gpus()
    with ThreadPoolExecutor(8) as pool:
        tried = dict(zip(seen, pool.map(try_device, [gpu.uuid for gpu in seen]), strict=True))
    for gpu, finding in tried.items():
        problems += [f"{gpu.name} ({gpu.uuid}): {n}" for n in (finding.error, *finding.notes) if n]
    usable = {gpu: finding for gpu, finding in tried.items() if not finding.error}

    # A job may get any of the GPUs, so only what all of them can do is offered.
    def devices(runtime: str) -> tuple[str, ...]:
        on_gpus = usable and all(runtime in finding.runtimes for finding in usable.values())
        return ("cpu", "cuda") if on_gpus else ("cpu",)

    meters = {
        "latency": True,
        "nvml": usable and all(finding.metered for finding in usable.values()),
        "rapl": os.access(read_settings().powercap_dir / "intel-rapl:0/energy_uj", os.R_OK),
    }
    hardware = Hardware(
        cpu=cpu_name(),
        cores=cpu_cores(),
        memory_bytes=_memory(),
        gpus=tuple(usable),
        meters=tuple(name for name, present in meters.items() if present),
        runtimes={name: devices(name) for name in installed_runtimes("cpu")},
        versions=_versions(),
    )
    return Inventory(hardware=hardware, problems=tuple(problems))


def installed_runtimes(device: str) -> list[str]:
    return [name for name, info in RUNTIMES.items() if info.installed and device in info.precisions]


def _versions() -> dict[str, str]:
    known: dict[str, str] = {}
    for name in filter(None, ["secateur", *(info.package for info in RUNTIMES.values())]):
        with suppress(ImportError):  # not installed, or under another name
            known[name] = version(name)
    return known


def try_device(uuid: str | None) -> Finding:
    """Compute on one GPU, chosen as a job's is; or on the CPU."""
    return _probe("cuda" if uuid else "cpu", CUDA_VISIBLE_DEVICES=uuid or "")


def _visible_gpus() -> tuple[tuple[Gpu, ...], list[str]]:
    """The GPUs that CUDA lists, and why any are missing.

    CUDA itself reads `CUDA_VISIBLE_DEVICES`, since it numbers GPUs otherwise than NVML does.
    NVML only counts them, which spares a machine with none the import of torch.
    """
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen in ("", "-1"):
        return (), []
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        return (), [] if absent else [f"NVIDIA's driver does not answer: {error}"]
    if not count:
        return (), []
    listed = _probe("list")
    if listed.error:
        return (), [f"none of the {count} GPU(s) can be used: {listed.error}"]
    if chosen is None and len(listed.gpus) < count:
        found = len(listed.gpus)
        return listed.gpus, [f"CUDA sees {found} of {count} GPUs; check access to /dev/nvidia*"]
    return listed.gpus, []


def _probe(question: str, **environment: str) -> Finding:
    """In a process of its own, which a broken driver may crash or hang."""
    command = [sys.executable, "-P", "-m", "secateur_workers.probe", question]
    try:
        run = subprocess.run(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(error=f"the probe gave no answer in {_PROBE_SECONDS} seconds")
    if run.returncode:
        last = run.stderr.strip().rpartition("\n")[2]
        return Finding(error=f"the probe ended with status {run.returncode}: {last:.300}")
    return Finding.model_validate_json(run.stdout.splitlines()[-1])


def _memory() -> int:
    """The machine's memory, or the container's where that is less."""
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
