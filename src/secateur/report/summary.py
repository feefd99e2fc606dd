"""A job's verdict in Markdown, for a pull request."""

import json
import re

from secateur.report.verdict import Verdict, judge
from secateur.spec.jobs import Outcome

SUMMARY_FILE = "summary.md"


def summarise(outcome: Outcome, *, changed: bool, title: str | None = None) -> str:
    """The gate's decision first, then the verdict with its figures, and last the plan."""
    verdict = judge(outcome, changed=changed)
    decision = {True: "Accepted", False: "Not accepted", None: None}[outcome.accepted]
    heading = ": ".join(filter(None, (decision, title))) or "Secateur"
    points = dict.fromkeys((*outcome.unmet, *verdict.warnings))
    rows = [_row(figure.label, figure.value, figure.detail) for figure in verdict.figures]
    blocks = [
        f"### {_text(heading)}",
        "\n".join(f"- {_text(point)}" for point in points),
        f"**{_text(verdict.headline)}**",
        "\n".join(["| | Result | |", "|---|---|---|", *rows]) if rows else "",
        _text(" ".join(verdict.basis)),
    ]
    if outcome.plan:
        # No line of it starts with a backtick, so nothing in a name can close the fence.
        steps = ",\n".join(f"  {json.dumps(step, ensure_ascii=False)}" for step in outcome.plan)
        blocks += ["<details><summary>Plan</summary>", f"```json\n[\n{steps}\n]\n```", "</details>"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def summarise_status(verdict: Verdict, title: str | None = None) -> str:
    """For a job that has no result."""
    blocks = [f"### {_text(title or 'Secateur')}", f"**{_text(verdict.headline)}**"]
    return "\n\n".join([*blocks, *map(_text, verdict.basis)]) + "\n"


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """On one line, with no markup. The empty comment keeps `@name` from notifying anybody."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("@", "@<!-- -->")
