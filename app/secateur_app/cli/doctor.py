"""`secateur doctor`."""

import typer

from secateur_app.cli import flags
from secateur_app.cli.exits import FAILED
from secateur_app.cli.terminal import aligned, show, show_json


def doctor(as_json: flags.Json = False) -> None:
    """Say what this machine can do, after trying its CPU and each GPU, and running one job."""
    import logging

    from pydantic import ByteSize

    from secateur.store import logs
    from secateur.store.errors import SettingsError
    from secateur.store.settings import ServiceSettings
    from secateur_app.demo.tour import SAMPLE
    from secateur_workers import self_test
    from secateur_workers.hardware import survey, try_device

    found, cpu = survey(), try_device(None)
    hardware = found.hardware
    problems = [*(f"CPU: {note}" for note in (cpu.error, *cpu.notes) if note), *found.problems]
    try:
        settings = ServiceSettings.load()
        logs.configure(settings)
        logging.disable(logging.INFO)
        failure = self_test.run(settings, hardware, SAMPLE)
    except SettingsError as error:
        failure = str(error)
    job = "failed" if failure else "succeeded"
    problems += [f"job: {failure}"] if failure else []

    def size(count: int) -> str:
        return ByteSize(count).human_readable(separator=" ")

    if as_json:
        show_json(
            {"hardware": hardware, "versions": cpu.runtimes, "job": job, "problems": problems}
        )
    else:
        gpus = [f"{gpu.name}, {size(gpu.memory_bytes)} ({gpu.uuid})" for gpu in hardware.gpus]
        runtimes = [
            f"{name} {version} on {' and '.join(hardware.runtimes[name])}"
            for name, version in cpu.runtimes.items()
        ]
        sections = {
            "CPU": [f"{hardware.cpu}, {hardware.cores} core(s), {size(hardware.memory_bytes)}"],
            "GPU": gpus,
            "Runtime": runtimes,
            "Meters": [", ".join(hardware.meters)],
            "Job": [job],
            "Problem": problems,
        }
        show(*aligned([(h, line) for h, lines in sections.items() for line in lines or ["none"]]))
    raise typer.Exit(FAILED if cpu.error or failure else 0)
