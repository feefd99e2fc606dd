"""What a verdict must say first: a missed limit, a large loss, or a guess that may be wrong.

A warning on a good result teaches its reader to skip the next. So a doubt is checked where it can
be, and one that does not bear on the result becomes a note.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from secateur.context import Context
from secateur.evaluation.normalisation import better_normalisation
from secateur.evaluation.scoring import evaluation_of
from secateur.model.comparison import outputs
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.report.verdict import describe_loss, describe_score
from secateur.span import Span
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.jobs import Job, Outcome
from secateur.spec.metrics import METRICS, describe_drop, metric_info
from secateur.spec.models import UNNORMALISED
from secateur.spec.pruning import Budget, Prune

QUANTIZATION_DROPPED = (
    "the input's quantised form was dropped, since this job changes its weights; end with a "
    "`quantize` step to make a new one"
)

_UNCHANGED, _LARGE_ERROR, _RUINOUS_ERROR = 0.02, 0.3, 0.7  # of the outputs' deviation
_LARGE_SHARE = 0.2  # of a score, which for a low one is less than five points
_LEAST_DROP = 0.01
_COMPANIONS = ("balanced_accuracy", "auroc", "spearman", "r2")
"""They fall where a headline may not, as accuracy does not when a rare class is lost."""
_ONE_ANSWER = 0.9  # of the samples
_TIMING_DRIFT = 0.03


def is_trained_here(job: Job, source: Model) -> bool:
    """Whether the job teaches its input anew, so that what that could do before says nothing."""
    first = next((step for step in job.steps if step.changes_model), None)
    return source.card.weights == "random" or (first is not None and first.relearns)


@dataclass(frozen=True)
class Caveats:
    """Iterates over a result's warnings, the gravest first."""

    job: Job
    context: Context
    model: Model
    """The result, as it was scored."""
    outcome: Outcome

    def __iter__(self) -> Iterator[str]:
        if self.context.feed is None:
            yield from self._unmeasured()
        else:
            yield from missed_drop(self.job, self.outcome)
            yield from self._blindness()
            yield from self._loss()
            yield from self._guessed_task()
            yield from self._guessed_normalisation()
        if not self.context.readings:
            quantized = self.context.source.quantization is not None
            yield from overrun(self.job, self.outcome, against_float=quantized)

    @property
    def _trained_here(self) -> bool:
        return is_trained_here(self.job, self.context.source)

    def _unmeasured(self) -> Iterator[str]:
        """An exact edit, or fp16, shows on any input that it has changed nothing."""
        source = self.context.source
        if not self.job.changes_model or source.card.weights == "random":
            return
        inputs = examples(source.card, 2)
        was, now = outputs(source, inputs), outputs(self.model, inputs)
        pairs = ((ours.double(), theirs.double()) for ours, theirs in zip(now, was, strict=True))
        if not all(a.dist(b) <= _UNCHANGED * (b - b.mean()).norm() for a, b in pairs):
            yield "With no data, the result is unrepaired, unmeasured and probably much worse."

    def _blindness(self) -> Iterator[str]:
        before, allowed = self.outcome.before, allowed_drop(self.job)
        if before.score is None or not self.job.changes_model or self._trained_here:
            return
        if before.at_chance:
            so = "`max_drop` went by `output_error`" if allowed else "no loss could show in it"
            why = f"which takes no skill, so {so}"
        elif allowed and metric_info(before.metric).share and before.score <= allowed:
            why = "so nothing could fail `max_drop`"
        else:
            return
        yield (
            f"The input model itself scores only {describe_score(before)}, {why}; check its "
            "preprocessing, its `task` and the labels."
        )

    def _loss(self) -> Iterator[str]:
        before, after = self.outcome.before, self.outcome.after
        if self._trained_here and after.against_input:
            return
        error = after.output_error or 0.0
        if self._is_large():
            yield f"A large loss: {describe_loss(before, after)}.{self._advice}"
        elif metric := self._fallen_companion():
            yield f"A large loss: {describe_loss(before, after, metric)}.{self._advice}"
        elif error > self._most_error() and not self._trained_here:
            change = f"an output is off by {error:.0%} of its standard deviation"
            yield f"A large change: {change}.{self._advice}"

    def _is_large(self) -> bool:
        before, after = self.outcome.before, self.outcome.after
        info, drop = metric_info(after.metric), after.drop or 0.0
        if before.at_chance or drop <= (allowed_drop(self.job) or 0):
            return False
        if after.against_input:
            return (after.expected_drop or 0) > info.large or drop > info.large_unlabelled
        if info.share:
            return drop > min(info.large, max(_LEAST_DROP, _LARGE_SHARE * (before.score or 0)))
        # A function of the user's has units of its own.
        return drop > info.large * (1 if after.metric in METRICS else abs(before.score or 1))

    def _fallen_companion(self) -> str | None:
        before, after = self.outcome.before.metrics, self.outcome.after.metrics
        if self.outcome.after.against_input or self.outcome.before.at_chance:
            return None
        most = max(_LARGE_SHARE, 2 * (allowed_drop(self.job) or 0))
        both = (name for name in _COMPANIONS if name in before and name in after)
        return next((n for n in both if before[n] - max(after[n], 0) > most), None)

    def _most_error(self) -> float:
        """The less the score can be trusted, the less the outputs may move."""
        before, after = self.outcome.before, self.outcome.after
        if after.drop is None and after.against_input:
            return max(metric_info(after.metric).large_unlabelled, allowed_drop(self.job) or 0)
        doubtful = after.drop is None or before.at_chance or self._is_unconfirmed
        return _LARGE_ERROR if doubtful else _RUINOUS_ERROR

    @property
    def _is_unconfirmed(self) -> bool:
        card = self.context.source.card
        return card.task_guessed and not card.classes

    def _guessed_task(self) -> Iterator[str]:
        """It does not matter to a result whose outputs have hardly moved."""
        if not self._is_unconfirmed:
            return
        context, source = self.context, self.context.source
        doubt = (
            f"The task was guessed to be {source.card.task} from the model's graph, with no labels "
            "to confirm it; if that is wrong, so are the scores: state `task`."
        )
        if self.job.changes_model and (self.outcome.after.output_error or 0) <= _LARGE_ERROR:
            span = Span(context.reporter, "scoring", 1, 1)
            metric = evaluation_of(source, context.data.report, context.device, span).metric
            if metric.trivial_score() < _ONE_ANSWER:
                context.reporter.warn(doubt)
                return
        yield doubt

    def _guessed_normalisation(self) -> Iterator[str]:
        split, before = self.context.data.report, self.outcome.before
        guessed = UNNORMALISED in self.context.source.card.notes
        if not guessed or self._trained_here or split.samples.normalized:
            return
        guess = "The preprocessing was guessed: with no `mean` and `std`, the model was given "
        if before.against_input or before.score is None:
            yield f"{guess}pixels from 0 to 1. State them if it was trained otherwise."
        elif better := better_normalisation(self.context):
            yield (
                f"{guess}pixels from 0 to 1, and it scores clearly better with mean "
                f"{list(better.mean)} and std {list(better.std)}. State those it was trained with."
            )

    @property
    def _advice(self) -> str:
        pruned = any(isinstance(step, Prune) for step in self.job.steps)
        if not pruned or any(isinstance(step, Compress) for step in self.job.steps):
            return ""
        return " `prune` only narrows layers; `compress` may do better within the same budget."


def allowed_drop(job: Job) -> float | None:
    """The drop that the job's searches were given, between them."""
    limits = [s.max_drop for s in job.steps if isinstance(s, Compress)]
    return sum(given) if (given := [x for x in limits if x is not None]) else None


def missed_drop(job: Job, outcome: Outcome) -> Iterator[str]:
    after, limit = outcome.after, allowed_drop(job)
    if limit is None or outcome.before.at_chance:
        return
    metric, drop = after.metric, after.drop
    if drop is None:  # the search went by the outputs themselves
        metric, drop = "fidelity", after.output_error or 0.0
    if drop <= limit + 1e-9:
        return
    search = [step for step in outcome.steps if isinstance(step, CompressResult)][-1]
    yield (
        f"`max_drop` is missed: it allows {describe_drop(metric, limit)}, and the drop is "
        f"{describe_drop(metric, drop)} on the report's {after.images:,} samples of "
        f"{after.split}. It was {describe_drop(metric, search.chosen.drop)} on the "
        f"{search.images:,} of {search.split} that the search chose by."
    )


def overrun(job: Job, outcome: Outcome, *, against_float: bool = False) -> Iterator[str]:
    """A budget that held when its step measured it, and clearly does not in the last timing.

    `against_float` says that the step measured from the float weights of a quantised input.
    """
    speed, budgets = outcome.speed, [getattr(s, "budget", None) for s in job.steps]
    timed = [each for each in budgets if isinstance(each, Budget) and "latency" in each.metrics]
    if speed is None or not timed:
        return
    reading = speed.latency
    limit = min(budget.share("latency", reading.before) for budget in timed)
    if reading.ratio <= limit * (1 + max(2 * reading.error, _TIMING_DRIFT)):
        return
    if against_float:
        yield (
            f"The budget of {limit:.2f} of the latency is met against the input's float "
            f"weights. Against its {outcome.before.file} the result takes "
            f"{reading.ratio:.2f}; end with a `quantize` step, or ask for less."
        )
    else:
        yield (
            f"The budget of {limit:.2f} of the latency held when it was checked, but the last "
            f"timing gave {reading.ratio:.2f}. Other load on a machine shifts such ratios: "
            "run the job on a quiet one, or ask for more than you need."
        )
