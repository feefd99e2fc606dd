"""`secateur doctor`."""

import typer

from secateur_app.cli import flags
from secateur_app.cli.exits import FAILED
from secateur_app.cli.terminal import aligned, show, show_json


def doctor(as_json: flags.Json = False) -> None:
    """Say what this machine can do, after running a small model on its CPU and on each GPU."""
    from pydantic import ByteSize

    from secateur.store.database import check_sqlite
    from secateur.store.errors import SettingsError
    from secateur_workers.hardware import survey, try_device

    found, cpu = survey(), try_device(None)
    hardware = found.hardware
    problems = [*(f"CPU: {note}" for note in (cpu.error, *cpu.notes) if note), *found.problems]
    try:
        check_sqlite()
    except SettingsError as error:
        problems.append(str(error))

    def size(count: int) -> str:
        return ByteSize(count).human_readable(separator=" ")

    if as_json:
        show_json({"hardware": hardware, "versions": cpu.runtimes, "problems": problems})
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
            "Problem": problems,
        }
        show(*aligned([(h, line) for h, lines in sections.items() for line in lines or ["none"]]))
    raise typer.Exit(FAILED if cpu.error else 0)
