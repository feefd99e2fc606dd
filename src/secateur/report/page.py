"""A job's report: one HTML file that fetches nothing."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from secateur.report import figures, scripts
from secateur.report.usage import usages
from secateur.report.verdict import Verdict, judge
from secateur.spec.compression import CompressResult
from secateur.spec.events import Point
from secateur.spec.jobs import Job, Outcome
from secateur.spec.metrics import metric_info
from secateur.spec.previews import Previews

_CURVE_POINTS = 600


@dataclass(frozen=True)
class Report:
    job: Job
    outcome: Outcome | Verdict
    """Or, for a job that has none, what became of it."""
    previews: Previews = field(default_factory=Previews)
    points: Iterable[Point] = ()
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file that the job delivered."""
    date: datetime = field(default_factory=lambda: datetime.now(UTC))
    title: str | None = None
    """By default the model's architecture."""


def policy() -> str:
    return (
        f"default-src 'none'; script-src {scripts.script_sources()}; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )


def render(report: Report) -> str:
    job, previews = report.job, report.previews
    if isinstance(report.outcome, Verdict):
        outcome, verdict = None, report.outcome
    else:
        outcome, verdict = report.outcome, judge(report.outcome, changed=job.changes_model)
    results = outcome.steps if outcome else ()
    search = next((r for r in reversed(results) if isinstance(r, CompressResult)), None)
    charts = {
        "widths": _widths(previews),
        "search": search and search.model_dump(include={"chosen", "frontier", "tried"}),
        "points": _thinned(report.points),
        "steps": [step.type for step in job.steps],
        "share": outcome and metric_info(outcome.after.metric or "top1").share,
    }
    page = (
        _templates()
        .get_template("report.html")
        .render(
            report=report,
            outcome=outcome,
            verdict=verdict,
            previews=previews,
            results=results,
            search=search,
            metric=metric_info(outcome.after.metric or "top1") if outcome else None,
            charts=charts,
            requests=[
                _options(step.model_dump(mode="json", exclude_unset=True)) for step in job.steps
            ],
            plan=[
                json.dumps(step, ensure_ascii=False) for step in (outcome.plan if outcome else ())
            ],
            usages=usages(report.files, previews.card, job.target, previews.wiring),
        )
    )
    # A name taken from a file system need not be valid Unicode.
    return page.encode(errors="replace").decode()


def _options(step: dict[str, Any]) -> str:
    given = {name: value for name, value in step.items() if name != "type"}
    return json.dumps(given, ensure_ascii=False)[1:-1]


def _widths(previews: Previews) -> list[dict[str, Any]]:
    """The input's layers, if any of them has changed."""
    after = {layer.name: layer for layer in previews.layers}
    rows = [
        {"before": layer.model_dump(), "after": after[layer.name].model_dump()}
        for layer in previews.layers_before
        if layer.name in after
    ]
    return rows if any(row["before"]["width"] != row["after"]["width"] for row in rows) else []


def _thinned(points: Iterable[Point]) -> list[dict[str, Any]]:
    """Enough of each series to draw it, and its last value."""
    series = defaultdict[tuple[int, str], list[Point]](list)
    for point in points:
        for name, value in point.values.items():
            if value is not None and math.isfinite(value):
                series[point.step, name].append(point)
    kept = defaultdict[tuple[int, int], dict[str, float]](dict)
    for (step, name), every in series.items():
        for point in every[:: -math.ceil(len(every) / _CURVE_POINTS)]:
            kept[step, point.iteration][name] = float(f"{point.values[name]:.5g}")
    return [{"step": s, "iteration": i, "values": kept[s, i]} for s, i in sorted(kept)]


def with_code(message: str) -> Markup:
    """A message as HTML, with what it has in backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(message))))


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("secateur.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("amount", "count", "duration", "percent", "points", "size", "times"):
        templates.filters[name] = getattr(figures, name)
    templates.filters["with_code"] = with_code
    templates.globals |= {"scripts": scripts, "policy": policy(), "version": version("secateur")}
    return templates
