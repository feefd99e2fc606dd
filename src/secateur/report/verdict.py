"""A job's outcome in one sentence and a few figures: the same on a page and on a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from secateur.report.figures import amount, count, percent, points, times
from secateur.spec.compression import CompressResult
from secateur.spec.condensation import CondenseResult
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import Outcome
from secateur.spec.quantization import INT8_FILE, QuantizeResult
from secateur.spec.speed import Comparison

Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Verdict:
    headline: str
    figures: tuple[Figure, ...]
    basis: tuple[str, ...]
    """Where and on what the figures were measured."""


def judge(outcome: Outcome, *, changed: bool) -> Verdict:
    """`changed` says whether the job made a new model."""
    before, after = outcome.before, outcome.after
    condensed = [step for step in outcome.steps if isinstance(step, CondenseResult)]
    if condensed and not changed:
        return _of_condensing(condensed[-1])
    if not changed:
        return _of_looking(after)
    return Verdict(
        _headline(outcome, before, after),
        tuple(_changes(outcome, before, after)),
        tuple(_basis(outcome, before, after)),
    )


def _is_int8(outcome: Outcome) -> bool:
    """Whether `after` describes the int8 file."""
    last = outcome.steps[-1]
    chosen = isinstance(last, CompressResult) and "quantize" in last.chosen.recipe
    return chosen or isinstance(last, QuantizeResult)


def _score(measures: Measures) -> tuple[str, float | None]:
    if measures.top1 is None and measures.miou is None:
        return measures.metric or "", measures.score
    return ("Top-1 accuracy", measures.top1) if measures.miou is None else ("mIoU", measures.miou)


def _headline(outcome: Outcome, before: Measures, after: Measures) -> str:
    gains = []
    if outcome.speed:
        gains.append(_pace(outcome.speed.latency))
    elif after.macs < 0.99 * before.macs:
        gains.append(f"{times(before.macs / max(1, after.macs))} less compute")
    if after.params < 0.99 * before.params:
        gains.append(f"{times(before.params / max(1, after.params))} smaller")
    elif after.sparsity > before.sparsity + 0.01:
        gains.append(f"{after.sparsity:.0%} zeros")
    (label, was), (_, now) = _score(before), _score(after)
    noun = "accuracy" if before.top1 is not None else label
    gain = (" but " if _is_no_faster(outcome) else " and ").join(gains)
    if was is None or now is None:
        sentence = f"{gain or 'a new model'}, with accuracy unmeasured"
    elif not gains:
        return f"{label} went from {percent(was)} to {percent(now)}"
    elif (drop := round(100 * (was - now), 1)) > 0:
        sentence = f"{gain}, for {drop} points of {noun}"
    else:
        sentence = f"{gain}, with no loss of {noun}"
    return sentence[0].upper() + sentence[1:]


def _is_clear(cost: Comparison) -> bool:
    return abs(cost.ratio - 1) > max(cost.error, 0.02)


def _is_no_faster(outcome: Outcome) -> bool:
    latency = outcome.speed.latency if outcome.speed else None
    return latency is not None and (latency.ratio > 1 or not _is_clear(latency))


def _pace(latency: Comparison) -> str:
    if not _is_clear(latency):
        return "no faster"
    ratio = latency.ratio
    return f"{times(1 / ratio)} as fast" if ratio < 1 else f"{times(ratio)} slower"


def _changes(outcome: Outcome, before: Measures, after: Measures) -> Iterator[Figure]:
    if speed := outcome.speed:
        yield _cost("Latency", speed.latency, "ms")
        if speed.energy:
            yield _cost("Energy", speed.energy, "mJ")
    (label, was), (_, now) = _score(before), _score(after)
    if was is not None and now is not None:
        tone: Tone = "plain" if abs(now - was) < 5e-4 else "good" if now > was else "bad"
        detail = f"{points(now - was)} points from {percent(was)}"
        yield Figure(label, percent(now), detail, tone)
    elif after.agreement is not None:
        yield Figure("Same answers", percent(after.agreement), "as the input model")
    yield _shrinkage("Parameters", before.params, after.params)
    yield _shrinkage("MACs", before.macs, after.macs)


def _cost(label: str, cost: Comparison, unit: str) -> Figure:
    tone: Tone = "plain" if not _is_clear(cost) else "good" if cost.ratio < 1 else "bad"
    detail = f"{_share(cost.ratio)} from {amount(cost.before)} {unit}"
    return Figure(label, f"{amount(cost.after)} {unit}", detail, tone)


def _shrinkage(label: str, was: int, now: int) -> Figure:
    if was == now:
        return Figure(label, count(now), "unchanged")
    detail = f"{_share(now / max(1, was))} from {count(was)}"
    return Figure(label, count(now), detail, "good" if now < was else "bad")


def _share(ratio: float) -> str:
    return f"{points(ratio - 1)}%"


def _basis(outcome: Outcome, before: Measures, after: Measures) -> Iterator[str]:
    if speed := outcome.speed:
        target, latency = speed.target, speed.latency
        threads = f", {target.threads} thread{'s' * (target.threads > 1)}"
        where = f"{speed.hardware}, in {speed.runtime} (batch of {target.batch}{threads})"
        if latency.measured:
            yield (
                f"Timed on {where}. The two models took turns for {latency.rounds} rounds, "
                f"which fixes their ratio to within {percent(latency.error)}."
            )
        else:
            yield "Latency is estimated from the readings that you supplied, and was not timed."
    yield from _scoring(after)
    if _is_no_faster(outcome) and after.macs < before.macs:
        yield "Fewer MACs do not always run faster; a latency budget aims at speed itself."
    if _is_int8(outcome):
        yield f"These figures are those of {INT8_FILE}. The other files hold the float model."
    if after.sparsity > before.sparsity + 0.01:
        yield "Zeros cost as much time and room as any other weight, except in a sparse runtime."


def _scoring(measures: Measures) -> Iterator[str]:
    if measures.interval is not None:
        low, high = map(percent, measures.interval)
        yield (
            f"Scored on {measures.images:,} samples of the {measures.split} split; "
            f"the score's 95% interval is {low} to {high}."
        )


def _of_looking(measures: Measures) -> Verdict:
    label, score = _score(measures)
    figures = [Figure("Parameters", count(measures.params)), Figure("MACs", count(measures.macs))]
    if score is None:
        headline = f"{count(measures.params)} parameters and {count(measures.macs)} MACs"
        return Verdict(headline, tuple(figures), ())
    figures.insert(0, Figure(label, percent(score)))
    return Verdict(f"{label} is {percent(score)}", tuple(figures), tuple(_scoring(measures)))


def _of_condensing(result: CondenseResult) -> Verdict:
    kept = f"{result.images_per_class:,} image{'s' * (result.images_per_class > 1)} a class"
    figures = [Figure("Images a class", f"{result.images_per_class:,}", f"by {result.method}")]
    if not result.trials:
        return Verdict(f"Condensed to {kept}", tuple(figures), ())
    trial = result.trials[0]
    ours, chance = trial.condensed.mean, trial.random.mean
    detail = f"{points(ours - chance)} points from a random pick"
    figures.append(
        Figure("Top-1 accuracy", percent(ours), detail, "good" if ours > chance else "bad")
    )
    figures.append(Figure("A random pick", percent(chance), "of as many real images"))
    basis = (
        f"Fresh {trial.architecture} networks ({len(trial.condensed.runs)} each) were trained on "
        f"either set, and scored on {result.images:,} real images of the {result.split} split."
    )
    return Verdict(f"With {kept}, a new network reaches {percent(ours)}", tuple(figures), (basis,))
