"""The rows of the Compare page, for one job."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from secateur.report.figures import amount, count, duration, percent, points, size, times
from secateur.spec.condensation import CondenseResult
from secateur.spec.evaluation import Evaluate
from secateur.spec.jobs import Outcome
from secateur.spec.metrics import metric_info
from secateur.spec.service import JobRequest


@dataclass(frozen=True)
class Measure:
    label: str
    text: str
    merit: float
    """Of two measures with one label, the better has more."""
    detail: str = ""
    conditions: dict[str, str] = field(default_factory=dict)
    """What must be the same for two measures to compare, each under the words for it."""


def measures(outcome: Outcome, job: JobRequest) -> list[Measure]:
    condensed = [step for step in outcome.steps if isinstance(step, CondenseResult)]
    if condensed and not job.changes_model:
        found = _of_condensing(condensed[-1], job)
    else:
        found = _of_model(outcome, job)
    seconds = sum(step.seconds for step in outcome.steps)
    return [*found, Measure("Time in steps", duration(seconds), -seconds)]


def _of_model(outcome: Outcome, job: JobRequest) -> Iterator[Measure]:
    after, speed = outcome.after, outcome.speed
    length = {"lengths": str(after.length)}
    if speed:
        timing = {"hardware": speed.hardware, "targets": speed.target.model_dump_json(), **length}
        error = f"to within {percent(speed.latency.error)}" * speed.latency.measured
        yield Measure("Speed-up", times(speed.speedup), speed.speedup, error, timing | _input(job))
        if (latency := after.latency_ms) is not None:
            yield Measure("Latency", f"{amount(latency)} ms", -latency, "", timing)
        if after.throughput:
            rate = after.throughput.tokens_per_second
            yield Measure("Writing", f"{amount(rate)} tokens/s", rate, "", timing)
    yield from _score(outcome, job)
    paired = _samples(outcome, job) | _input(job)
    if after.metric != "kl" and (kl := after.metrics.get("kl")) is not None:
        yield Measure(metric_info("kl").label, f"{kl:.3g}", -kl, "", paired)
    if after.output_error is not None:
        yield Measure("Output error", percent(after.output_error), -after.output_error, "", paired)
    if after.size_mb is not None:
        yield Measure("File size", size(1e6 * after.size_mb), -after.size_mb)
    yield Measure("Parameters", count(after.params), -after.params)
    yield Measure("MACs", count(after.macs), -after.macs, "", length)


def _input(job: JobRequest) -> dict[str, str]:
    return {"input models": str(job.model)}


def _samples(outcome: Outcome, job: JobRequest) -> dict[str, str]:
    """Only a subset that an `evaluate` step draws depends on the job's seed."""
    drawn = any(isinstance(step, Evaluate) and step.images for step in job.steps)
    seed = job.seed if drawn and not job.changes_model else None
    return {"samples": f"{job.dataset} {outcome.after.split} {outcome.after.images} {seed}"}


def _score(outcome: Outcome, job: JobRequest) -> Iterator[Measure]:
    after = outcome.after
    # The results of the first release have no `metric` and no `score`.
    name = after.metric or ("top1" if after.miou is None else "miou")
    was, now = (m.score if after.metric else getattr(m, name) for m in (outcome.before, after))
    if now is None:
        return
    info = metric_info(name)
    write, detail = percent if info.share else "{:.4g}".format, ""
    if was is not None and was != now:
        detail = f"{points(now - was)} points " * info.share + f"from {write(was)}"
    label = info.label + ", against the input model" * after.against_input
    conditions = _samples(outcome, job) | (_input(job) if after.against_input else {})
    yield Measure(label, write(now), -now if info.lower_is_better else now, detail, conditions)


def _of_condensing(result: CondenseResult, job: JobRequest) -> Iterator[Measure]:
    yield Measure("Images a class", f"{result.images_per_class:,}", -result.images_per_class)
    for trial in result.trials[:1]:
        ours, chance = trial.condensed.mean, trial.random.mean
        detail = f"{points(ours - chance)} points from a random pick"
        samples = f"{job.dataset} {result.split} {result.images}"
        conditions = {"samples": samples, "networks": trial.architecture}
        yield Measure("Accuracy of a new network", percent(ours), ours, detail, conditions)
