"""A result as a folder: its files, its plan and outcome as JSON, and its report."""

import json
from dataclasses import replace
from pathlib import Path

from secateur.report.page import Report, render
from secateur.report.usage import PLAN_FILE
from secateur.spec.errors import ExportError
from secateur.spec.jobs import Outcome

REPORT_FILE, RESULT_FILE = "report.html", "result.json"


def write_report(folder: Path, report: Report, outcome: Outcome, files: dict[str, Path]) -> Path:
    """Describe `files`, which are in the folder already."""
    sizes = {name: path.stat().st_size for name, path in files.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if outcome.plan:
            (folder / PLAN_FILE).write_text(json.dumps([*outcome.plan], indent=2), "utf-8")
            sizes[PLAN_FILE] = (folder / PLAN_FILE).stat().st_size
        (folder / RESULT_FILE).write_text(outcome.model_dump_json(indent=2), "utf-8")
        page = render(replace(report, outcome=outcome, files=sizes))
        (folder / REPORT_FILE).write_text(page, "utf-8")
    except OSError as error:
        raise ExportError(f"{error.filename or folder} was not written: {error.strerror}") from None
    return folder / REPORT_FILE
