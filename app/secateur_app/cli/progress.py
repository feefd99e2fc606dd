"""Following a job: a bar on a terminal, plain lines in a pipe."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from secateur.client import Client
from secateur.spec.service import JobInfo, JobResult


def follow(client: Client, job: JobInfo, title: str, console: Console) -> JobResult:
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[state]}", markup=False),
        console=console,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task, last_tenth = bar.add_task(title, total=1, state=""), -1

    def show(info: JobInfo) -> None:
        nonlocal last_tenth
        fraction = info.progress.fraction if info.progress else 0.0
        bar.update(task, completed=fraction, state=_state(info))
        if bar.disable and int(10 * fraction) != last_tenth:
            last_tenth = int(10 * fraction)
            console.print(f"{title}: {fraction:.0%}, {_state(info)}", markup=False, soft_wrap=True)

    with bar:
        return client.wait(job, on_progress=show)


def _state(job: JobInfo) -> str:
    if job.status != "running":
        return job.status
    if job.progress is None:
        return "starting"
    eta = job.progress.eta_seconds
    return f"{job.progress.phase}, {_duration(eta)} left" if eta else job.progress.phase


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
