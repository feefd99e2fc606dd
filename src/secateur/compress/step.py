"""The `compress` step: search, choose, and hand over the frontier."""

from copy import deepcopy

from secateur.compress.budget_search import BudgetSearch
from secateur.compress.candidates import CandidateBuilder, Entry, OutOfTimeError
from secateur.compress.max_drop_search import MaxDropSearch
from secateur.context import Context
from secateur.model.module import Model
from secateur.spec.compression import Compress, CompressResult


def compress(model: Model, step: Compress, context: Context) -> tuple[Model, CompressResult]:
    builder, reporter = CandidateBuilder(deepcopy(model), step, context), context.reporter
    search = MaxDropSearch(builder) if step.budget is None else BudgetSearch(builder, step.budget)
    try:
        search.search()
    except OutOfTimeError:
        reporter.warn(
            f"the search was cut short at {step.minutes:g} minutes; more may find a better model"
        )
    chosen = search.best
    if step.max_drop is not None:
        _warn_of_doubt(builder, chosen, step.max_drop)
    frontier = [e for e in builder.entries if e is chosen or not _is_beaten(e, builder.entries)]
    frontier.sort(key=lambda entry: entry.candidate.speedup)
    for index, entry in enumerate(frontier):
        if entry.candidate.recipe:
            entry.model.card = entry.model.card.model_copy(update={"weights": "derived"})
        reporter.offer(index, entry.model)
    return chosen.model, CompressResult(
        split=builder.evaluator.split.name,
        images=len(builder.evaluator.split),
        confidence=builder.evaluator.confidence,
        chosen=chosen.candidate,
        frontier=tuple(entry.candidate for entry in frontier),
        tried=tuple(entry.candidate for entry in builder.entries),
    )


def _is_beaten(entry: Entry, entries: list[Entry]) -> bool:
    ours = entry.candidate
    others = (other.candidate for other in entries)
    return any(other.speedup > ours.speedup and other.score >= ours.score for other in others)


def _warn_of_doubt(builder: CandidateBuilder, chosen: Entry, max_drop: float) -> None:
    images, (low, high) = len(builder.evaluator.split), chosen.candidate.interval
    if not chosen.candidate.recipe:
        builder.reporter.warn(
            f"no faster model was found within a drop of {max_drop:g}, so the model is unchanged; "
            "see the frontier for what a larger drop would give"
        )
    narrowest = min(
        (e.candidate.interval[1] - e.candidate.interval[0] for e in builder.entries[1:]), default=0
    )
    if max(high - low, narrowest) / 2 > max_drop:
        builder.reporter.warn(
            f"{images} images are too few to judge a drop of {max_drop:g}, which they measure to "
            f"±{max(high - low, narrowest) / 2:.4f}; give a larger validation split"
        )
    elif high > max_drop:
        builder.reporter.warn(
            f"the drop is {chosen.candidate.drop:.4f} on {images} images, but may be as much as "
            f"{high:.4f}; set `confidence` to hold that bound to max_drop"
        )
