"""What a job asks of the worker that runs it: cores, a runtime, a meter, a kind of machine.

`met_by` decides in SQL, so that a claim is one query. `lack` decides the same for one job, and
puts it in words.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Row

from secateur.spec.jobs import Job
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.service import Hardware
from secateur.store.tables import jobs


def of(job: Job, fleet: Iterable[Hardware]) -> dict[str, Any]:
    """The columns of the job's row that say where it can run, given the workers that are alive."""
    target, timed_on_gpu = job.target, job.target.device == "cuda"
    # A job that computes on the CPU but is timed on a GPU must have that GPU to itself.
    gpus, processes = (int(timed_on_gpu), job.devices) if job.device == "cpu" else (job.devices, 1)
    runtime = _runtime(target.runtime, target.device)
    # A runtime that is a program also scores and checks the files. Without it that is simulated.
    scores = RUNTIMES[target.runtime].program and any(runtime in _runtimes(h) for h in fleet)
    return {
        "queue": "cuda" if timed_on_gpu else job.device,
        "gpus": gpus,
        "cores": max(processes, target.threads if job.meters else 1),
        "runtime": runtime if job.meters or scores else None,
        "meter": ("nvml" if timed_on_gpu else "rapl") if "energy" in job.meters else None,
    }


def met_by(hardware: Hardware, *, on_gpus: bool) -> ColumnElement[bool]:
    # On the CPU, an `auto` job takes a core for each GPU that it would have had.
    devices = len(hardware.gpus) if on_gpus else hardware.cores
    return (
        (jobs.c.gpus <= devices)
        & (jobs.c.cores <= hardware.cores)
        & (jobs.c.runtime.is_(None) | jobs.c.runtime.in_(_runtimes(hardware)))
        & (jobs.c.meter.is_(None) | jobs.c.meter.in_(hardware.meters))
        & (jobs.c.machine.is_(None) | (jobs.c.machine == machine(hardware, on_gpus=on_gpus)))
    )


def machine(hardware: Hardware, *, on_gpus: bool) -> str:
    """What a child's worker has in common with its parent's, so that their timings compare."""
    gpus = sorted({gpu.name for gpu in hardware.gpus}) if on_gpus else []
    versions = (f"{name} {version}" for name, version in sorted(hardware.versions.items()))
    return ", ".join([hardware.cpu, *gpus, *versions])


def lack(hardware: Hardware, job: Row[Any]) -> tuple[str, str] | None:
    """The first column of `job` that this hardware does not meet, and what that asks for."""
    short_of_gpus = job.gpus > len(hardware.gpus)
    if job.runtime and job.runtime not in _runtimes(hardware):
        return "runtime", job.runtime
    if job.cores > hardware.cores:
        return "cores", f"{job.cores} cores"
    if job.queue == "auto" and short_of_gpus and job.gpus > hardware.cores:
        return "cores", f"{job.gpus} cores or GPUs"
    if job.meter and job.meter not in hardware.meters:
        return "meter", f"an energy meter ({job.meter})"
    if job.queue == "cuda" and short_of_gpus:
        return "gpus", gpus_in_words(job.gpus)
    return None


def gpus_in_words(count: int) -> str:
    return "a GPU" if count == 1 else f"{count} GPUs"


def _runtime(name: str, device: str) -> str:
    return f"{name} on {device}"


def _runtimes(hardware: Hardware) -> list[str]:
    return [_runtime(name, d) for name, devices in hardware.runtimes.items() for d in devices]
