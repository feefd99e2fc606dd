"""How a finished job is printed."""

from pathlib import Path

import typer

from secateur.report.folder import REPORT_FILE
from secateur.report.verdict import judge
from secateur.spec.jobs import Outcome
from secateur_app.cli.exits import NOT_ACCEPTED
from secateur_app.cli.terminal import aligned, say, show


def show_verdict(outcome: Outcome, *, changed: bool) -> None:
    verdict = judge(outcome, changed=changed)
    rows = [(f"  {figure.label}", figure.value, figure.detail) for figure in verdict.figures]
    show(*verdict.warnings, verdict.headline, "", *aligned(rows), "", *verdict.basis)


def show_folder(folder: Path) -> None:
    files = sorted(path.name for path in folder.iterdir() if path.name != REPORT_FILE)
    show(f"Files:  {', '.join(files)} in {folder}", f"Report: {folder / REPORT_FILE}")


def pass_gate(outcome: Outcome) -> None:
    """End the command with its own status where the result misses what was required."""
    if outcome.accepted is False:
        say(f"secateur: not accepted: {'; '.join(outcome.unmet)}")
        raise typer.Exit(NOT_ACCEPTED)
