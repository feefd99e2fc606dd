"""The rows of the Compare page, for one job."""

from collections.abc import Iterator
from dataclasses import dataclass

from secateur.report.figures import amount, count, duration, percent, points, size, times
from secateur.spec.condensation import CondenseResult
from secateur.spec.jobs import Outcome
from secateur.spec.metrics import metric_info


@dataclass(frozen=True)
class Measure:
    label: str
    text: str
    merit: float
    """Of two measures with one label, the better has more."""
    detail: str = ""


def measures(outcome: Outcome, *, changed: bool) -> list[Measure]:
    """`changed` says whether the job made a new model."""
    condensed = [step for step in outcome.steps if isinstance(step, CondenseResult)]
    found = _of_condensing(condensed[-1]) if condensed and not changed else _of_model(outcome)
    seconds = sum(step.seconds for step in outcome.steps)
    return [*found, Measure("Time in steps", duration(seconds), -seconds)]


def _of_model(outcome: Outcome) -> Iterator[Measure]:
    after = outcome.after
    if outcome.speed:
        yield Measure("Speed-up", times(outcome.speed.speedup), outcome.speed.speedup)
    if after.latency_ms is not None:
        yield Measure("Latency", f"{amount(after.latency_ms)} ms", -after.latency_ms)
    yield from _score(outcome)
    if after.output_error is not None:
        yield Measure("Output error", amount(after.output_error), -after.output_error)
    if after.size_mb is not None:
        yield Measure("File size", size(1e6 * after.size_mb), -after.size_mb)
    yield Measure("Parameters", count(after.params), -after.params)
    yield Measure("MACs", count(after.macs), -after.macs)


def _score(outcome: Outcome) -> Iterator[Measure]:
    after = outcome.after
    # The results of the first release have no `metric` and no `score`.
    name = after.metric or ("top1" if after.miou is None else "miou")
    was, now = (m.score if after.metric else getattr(m, name) for m in (outcome.before, after))
    if now is None:
        return
    info = metric_info(name)
    write, detail = percent if info.share else amount, ""
    if was is not None and was != now:
        detail = f"{points(now - was)} points " * info.share + f"from {write(was)}"
    label = info.label + ", against the input model" * after.against_input
    yield Measure(label, write(now), -now if info.lower_is_better else now, detail)


def _of_condensing(result: CondenseResult) -> Iterator[Measure]:
    yield Measure("Images a class", f"{result.images_per_class:,}", -result.images_per_class)
    for trial in result.trials[:1]:
        ours, chance = trial.condensed.mean, trial.random.mean
        detail = f"{points(ours - chance)} points from a random pick"
        yield Measure("Accuracy of a new network", percent(ours), ours, detail)
