"""What a verdict must say first: a large loss, a guess, or something that was not measured."""

from collections.abc import Iterator

from secateur.context import Context
from secateur.report.verdict import describe_loss
from secateur.spec.compression import Compress
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import Job
from secateur.spec.metrics import metric_info
from secateur.spec.models import UNNORMALISED
from secateur.spec.pruning import Budget, Prune
from secateur.spec.speed import Speed

_LARGE_DROP = 0.05
_LARGE_ERROR = _LARGE_DROP**0.5  # which costs five points of R²
_RUINOUS_ERROR = 0.7
_NO_SKILL = 0.01
_TIMING_DRIFT = 0.03


def caveats(job: Job, context: Context, before: Measures, after: Measures) -> Iterator[str]:
    feed, card = context.feed, context.source.card
    first = next((step for step in job.steps if step.changes_model), None)
    trained_here = card.weights == "random" or (first is not None and first.relearns)
    if feed is None:
        if first is not None and card.weights != "random":
            yield "With no data, the result is unrepaired, unmeasured and probably much worse."
        return
    # This comes first, since it puts every other score in doubt.
    allowed = max((getattr(step, "max_drop", None) or 0 for step in job.steps), default=0)
    if (
        (allowed or (first is not None and not trained_here))
        and before.score is not None
        and metric_info(before.metric).share
        and before.score <= max(allowed, _NO_SKILL)
    ):
        blindness = "nothing could fail `max_drop`" if allowed else "no loss could show"
        yield (
            f"The input model itself scores only {before.score:.1%}, so {blindness}; check its "
            "preprocessing and the labels."
        )
    error = after.output_error or 0.0
    if (after.drop or 0) > _LARGE_DROP and not (trained_here and after.against_input):
        yield f"A large loss: {describe_loss(before, after)}.{_advice(job)}"
    elif error > (_LARGE_ERROR if after.drop is None else _RUINOUS_ERROR) and not trained_here:
        change = f"an output is off by {error:.0%} of its standard deviation"
        yield f"A large change: {change}.{_advice(job)}"
    if card.task_guessed and not card.classes:
        yield (
            f"The task was guessed to be {card.task} from the model's graph, with no labels to "
            "confirm it; if that is wrong, so are the scores: state `task`."
        )
    if UNNORMALISED in card.notes and not (trained_here or feed.report.samples.normalized):
        yield (
            "The preprocessing was guessed: with no `mean` and `std`, the model was given pixels "
            "from 0 to 1. State them if it was trained otherwise."
        )
    if feed.dataset.summary.unsplit and card.weights != "random" and not after.against_input:
        yield (
            f"The data has no test split, so the model may have been trained on the {after.images} "
            "samples that were held out to score it; give it unseen ones."
        )


def overruns(job: Job, context: Context, speed: Speed | None) -> Iterator[str]:
    """A budget that held when its step measured it, and clearly does not in the last timing."""
    budgets = [getattr(step, "budget", None) for step in job.steps]
    timed = [each for each in budgets if isinstance(each, Budget) and "latency" in each.metrics]
    if speed is None or not timed or context.readings:  # those are of another machine
        return
    reading = speed.latency
    limit = min(budget.share("latency", reading.before) for budget in timed)
    if reading.ratio > limit * (1 + max(2 * reading.error, _TIMING_DRIFT)):
        yield (
            f"The budget of {limit:.2f} of the latency held when it was checked, but the last "
            f"timing gave {reading.ratio:.2f}. Other load on a machine shifts such ratios: run "
            "the job on a quiet one, or ask for more than you need."
        )


def _advice(job: Job) -> str:
    pruned = any(isinstance(step, Prune) for step in job.steps)
    if not pruned or any(isinstance(step, Compress) for step in job.steps):
        return ""
    return " `prune` only narrows layers; `compress` may do better within the same budget."
