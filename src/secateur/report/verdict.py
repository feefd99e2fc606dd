"""A job's outcome in one sentence and a few figures: the same on a page and on a terminal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from secateur.report.figures import amount, count, percent, points, size, times
from secateur.report.language import decoder_basis, decoder_figures
from secateur.spec.compression import CompressResult
from secateur.spec.condensation import CondenseResult
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import Outcome
from secateur.spec.metrics import MetricInfo, describe_drop, metric_info
from secateur.spec.quantization import QUANTIZED_FILES, QuantizeResult, file_name, safety
from secateur.spec.runtimes import INT4_RUNTIME
from secateur.spec.speed import Comparison

Tone = Literal["good", "bad", "plain"]

_OLD_INDEX = "ndcg_old_index", "neighbours_old_index"
_LARGER = 1.1  # a file grows by a few percent from its card and its names alone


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
    warnings: tuple[str, ...] = ()
    """What has to be read before the headline."""
    acceptance: str = ""
    """Whether the job's `require` is met, where it has one."""
    remarks: tuple[str, ...] = ()
    """What limits the figures, and is no fault of the result."""

    def __str__(self) -> str:
        sentences = *self.warnings, f"{self.headline}.", self.acceptance, *self.remarks
        return " ".join(filter(None, sentences))


class _Score(NamedTuple):
    info: MetricInfo
    value: float

    def __str__(self) -> str:
        return _spell(self.info, self.value)


def judge(outcome: Outcome, *, changed: bool) -> Verdict:
    """`changed` says whether the job made a new model."""
    before, after = outcome.before, outcome.after
    condensed = [step for step in outcome.steps if isinstance(step, CondenseResult)]
    if changed:
        verdict = Verdict(
            _headline(outcome, before, after),
            tuple(_changes(outcome, before, after)),
            tuple(_basis(outcome, before, after)),
        )
    else:
        verdict = _of_condensing(condensed[-1]) if condensed else _of_looking(after)
    seen = (
        f"The data has no test split, so the model may have been trained on the {after.images} "
        "samples that were held out to score it."
    )
    remarks = (seen,) * after.maybe_seen
    return replace(
        verdict, warnings=outcome.warnings, acceptance=_acceptance(outcome), remarks=remarks
    )


def describe_loss(before: Measures, after: Measures, metric: str | None = None) -> str:
    """By the headline, or by another of their metrics."""
    info = metric_info(metric or after.metric)
    was, now = (x.metrics[metric] if metric else x.score for x in (before, after))
    assert now is not None
    if after.against_input or was is None:
        return f"against the input model, it scores only {_spell(info, now)} for {_noun(info)}"
    return f"{_noun(info)} went from {_spell(info, was)} to {_spell(info, now)}"


def describe_score(measures: Measures) -> str:
    score = _score(measures)
    assert score
    return f"{score} for {_noun(score.info)}"


def _acceptance(outcome: Outcome) -> str:
    if outcome.accepted is None:
        return ""
    return "Accepted." if outcome.accepted else f"Not accepted ({'; '.join(outcome.unmet)})."


def _quantized_file(outcome: Outcome) -> str | None:
    """The one that `after` describes, if any. Older results name no file, and knew only int8."""
    if outcome.after.file:
        return outcome.after.file if outcome.after.file in QUANTIZED_FILES else None
    last = outcome.steps[-1]
    if isinstance(last, QuantizeResult):
        return file_name(last.precision)
    chosen = isinstance(last, CompressResult) and "quantize" in last.chosen.recipe
    return file_name("int8") if chosen else None


def _size_ratio(before: Measures, after: Measures) -> float:
    """Of the deployed files, or where there are none, of the parameters."""
    if before.size_mb and after.size_mb:
        return before.size_mb / after.size_mb
    return before.params / max(1, after.params)


def _score(measures: Measures) -> _Score | None:
    """Results from before there was a `metric` have only `top1` or `miou`."""
    pairs = (measures.metric, measures.score), ("top1", measures.top1), ("miou", measures.miou)
    return next((_Score(metric_info(name), x) for name, x in pairs if x is not None), None)


def _spell(info: MetricInfo, value: float) -> str:
    return percent(value) if info.share else f"{value:.4g}"


def _noun(info: MetricInfo) -> str:
    """Its label inside a sentence."""
    label = info.label.removeprefix("Top-1 ")
    plain = label.removesuffix(" F1")[1:].islower() and label != "Spearman"
    return label[0].lower() + label[1:] if plain else label


def _headline(outcome: Outcome, before: Measures, after: Measures) -> str:
    gains = []
    if outcome.speed:
        gains.append(_pace(outcome.speed.latency))
    elif after.macs < 0.99 * before.macs:
        gains.append(f"{times(before.macs / max(1, after.macs))} less compute")
    if (ratio := _size_ratio(before, after)) > 1.01:
        gains.append(f"{times(ratio)} smaller")
    elif ratio < 1 / _LARGER and before.size_mb:
        gains.append(f"{times(1 / ratio)} larger")
    elif after.sparsity > before.sparsity + 0.01:
        gains.append(f"{after.sparsity:.0%} zeros")
    was, now = _score(before), _score(after)
    gain = (" but " if _is_no_faster(outcome) != (ratio < 1 / _LARGER) else " and ").join(gains)
    if was is None or now is None or after.against_input:
        sentence = f"{gain or 'a new model'}, with {_unlabelled(after, now)}"
    elif not gains:
        return f"{now.info.label} went from {was} to {now}"
    elif not now.info.share:
        sentence = f"{gain}, with {_noun(now.info)} going from {was} to {now}"
    elif (drop := round(100 * (was.value - now.value), 1)) > 0:
        sentence = f"{gain}, for {drop} points of {_noun(now.info)}"
    else:
        sentence = f"{gain}, with no loss of {_noun(now.info)}" + " seen" * bool(outcome.warnings)
    return sentence[0].upper() + sentence[1:]


def _unlabelled(after: Measures, score: _Score | None) -> str:
    if after.metric == "agreement":
        return f"{score} of the answers unchanged and accuracy unmeasured"
    if score is None or after.metric == "fidelity":
        error = after.output_error
        return "accuracy unmeasured" if error is None else f"an output error of {percent(error)}"
    if after.metric == "neighbours":
        return f"{score} of each sample's nearest neighbours kept"
    return f"{_noun(score.info)} {score} against the input model"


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
    was, now = _score(before), _score(after)
    if now and after.against_input:
        if after.metric != "fidelity":
            yield Figure(now.info.label, str(now), "against the input model")
    elif was and now:
        gain = (now.value - was.value) * (-1 if now.info.lower_is_better else 1)
        clear = abs(gain) >= 5e-4 * (1 if now.info.share else abs(was.value))
        change = f"{points(gain)} points " * now.info.share
        tone: Tone = "plain" if not clear or not gain else "good" if gain > 0 else "bad"
        yield Figure(now.info.label, str(now), f"{change}from {was}", tone)
    elif after.agreement is not None:
        yield Figure("Same answers", percent(after.agreement), "as the input model")
    for name in (name for name in _OLD_INDEX if name in after.metrics and name != after.metric):
        detail = "new queries, on the input model's vectors"
        yield Figure(metric_info(name).label, percent(after.metrics[name]), detail)
    label = now and now.info.label
    yield from (Figure(*each) for each in decoder_figures(before, after) if each[0] != label)
    if after.output_error is not None:
        yield Figure("Output error", percent(after.output_error), "of the outputs' deviation")
    if before.size_mb and after.size_mb:
        sizes = (round(1e6 * before.size_mb), round(1e6 * after.size_mb))
        yield _shrinkage("File", *sizes, spell=size)
    yield _shrinkage("Parameters", before.params, after.params)
    yield _shrinkage("MACs", before.macs, after.macs)


def _cost(label: str, cost: Comparison, unit: str) -> Figure:
    tone: Tone = "plain" if not _is_clear(cost) else "good" if cost.ratio < 1 else "bad"
    detail = f"{_share(cost.ratio)} from {amount(cost.before)} {unit}"
    return Figure(label, f"{amount(cost.after)} {unit}", detail, tone)


def _shrinkage(label: str, was: int, now: int, spell: Callable[[int], str] = count) -> Figure:
    if was == now:
        return Figure(label, spell(now), "unchanged")
    detail = f"{_share(now / max(1, was))} from {spell(was)}"
    return Figure(label, spell(now), detail, "good" if now < was else "bad")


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
    if after.length:
        source = ", the median length in the data" * bool(speed and after.split)
        source = ", as the target says" if speed and speed.target.length else source
        yield f"MACs and latency are for {after.length} tokens{source}."
    yield from decoder_basis(after)
    yield from _scoring(after)
    if _is_no_faster(outcome) and after.macs < before.macs:
        yield "Fewer MACs do not always run faster; a latency budget aims at speed itself."
    if before.file in QUANTIZED_FILES:
        yield f"The figures before are those of the input's {before.file}."
    if file := _quantized_file(outcome):
        yield f"These figures are those of {file}. The other files hold the float model."
        if file == file_name("int4"):
            yield f"It needs ONNX Runtime {INT4_RUNTIME}."
        last = outcome.steps[-1]
        if isinstance(last, QuantizeResult) and last.safety:
            yield last.safety
        elif speed and after.file == file_name("int8"):
            yield safety(saturates=speed.target.processor != "any")
    if after.sparsity > before.sparsity + 0.01:
        yield "Zeros cost as much time and room as any other weight, except in a sparse runtime."


def _scoring(measures: Measures) -> Iterator[str]:
    if measures.interval is not None and (score := _score(measures)):
        low, high = (_spell(score.info, bound) for bound in measures.interval)
        yield (
            f"Scored on {measures.images:,} samples of the {measures.split} split; "
            f"the score's 95% interval is {low} to {high}."
        )
    if measures.drop_interval and not measures.against_input and (score := _score(measures)):
        low, high = (describe_drop(measures.metric, bound) for bound in measures.drop_interval)
        what = "error's rise" if score.info.relative else "drop"
        yield f"Sample for sample, the {what} is {low.removesuffix(' points')} to {high}."


def _of_looking(measures: Measures) -> Verdict:
    score = None if measures.against_input else _score(measures)
    figures = [Figure("Parameters", count(measures.params)), Figure("MACs", count(measures.macs))]
    if score is None:
        headline = f"{count(measures.params)} parameters and {count(measures.macs)} MACs"
        return Verdict(headline, tuple(figures), ())
    figures.insert(0, Figure(score.info.label, str(score)))
    return Verdict(f"{score.info.label} is {score}", tuple(figures), tuple(_scoring(measures)))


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
