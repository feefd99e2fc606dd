"""Following work: a bar on a terminal, plain lines in a pipe."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from secateur.client import Client
from secateur.report.figures import duration, size
from secateur.spec.service import JobInfo, JobResult
from secateur_app.cli.terminal import plain, say


class Bar:
    """A progress bar. In a pipe it prints a line for each tenth, or nothing if `transient`."""

    def __init__(self, title: str, *, transient: bool = False) -> None:
        self._title, self._transient = plain(title), transient
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[state]}", markup=False),
            console=Console(stderr=True, emoji=False),
            refresh_per_second=4,
            transient=transient,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(self._title, total=1, state="")
        self._said: object = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # or it prints an empty line
            self._bar.stop()

    def show(self, fraction: float, state: str) -> None:
        self._bar.update(self._task, completed=fraction, state=plain(state))
        # At either end, the state is all that moves.
        news = int(10 * fraction) if 0 < fraction < 1 else state
        if self._bar.disable and not self._transient and news != self._said:
            self._said = news
            say(f"{self._title}: {fraction:.0%}, {state}")

    def show_bytes(self, done: int, total: int) -> None:
        self.show(done / max(1, total), f"{size(done)} of {size(total)}")


def follow(client: Client, job: JobInfo, title: str) -> JobResult:
    def show(info: JobInfo) -> None:
        bar.show(info.progress.fraction if info.progress else 0.0, _state(info))

    with Bar(title) as bar:
        return client.wait(job, on_progress=show)


def describe(phase: str, eta_seconds: float | None) -> str:
    return f"{phase}, {duration(eta_seconds)} left" if eta_seconds else phase


def _state(job: JobInfo) -> str:
    if job.status != "running":
        behind = f", with {job.ahead} ahead" if job.ahead else ""
        return f"waiting for {job.waiting_for}{behind}" if job.waiting_for else job.status
    return describe(job.progress.phase, job.progress.eta_seconds) if job.progress else "starting"
