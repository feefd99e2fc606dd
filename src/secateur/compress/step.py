"""The `compress` step: search, choose, and hand over the frontier."""

from copy import deepcopy
from typing import get_args

import torch

from secateur.channels.scope import analyse_scope
from secateur.compress.budget_search import BudgetSearch
from secateur.compress.candidates import Candidates, Entry
from secateur.compress.deadline import OutOfTimeError
from secateur.compress.max_drop_search import MaxDropSearch
from secateur.compress.planner import Draft
from secateur.context import Context
from secateur.model.module import Model
from secateur.runtimes.export import deliver
from secateur.spec.compression import Compress, CompressResult, CutKind
from secateur.spec.errors import Interrupted


def compress(model: Model, step: Compress, context: Context) -> tuple[Model, CompressResult]:
    if step.include is not None or step.exclude:
        analyse_scope(model, step)  # refuses a pattern that matches nothing
    candidates, reporter = Candidates(model, step, context), context.reporter
    search = (
        BudgetSearch(candidates)
        if step.max_drop is None
        else MaxDropSearch(candidates, step.max_drop)
    )
    try:
        with torch.no_grad():
            search.search()
    except OutOfTimeError:
        candidates.planner.hurried = True
    except KeyboardInterrupt as interrupt:
        if search.best is None or not search.best.draft.recipe:
            raise
        raise interrupted(_derived(search.best.draft.model)) from interrupt
    if candidates.planner.hurried:
        reporter.warn(
            f"the search was cut short at {step.minutes:g} minutes; more may find a better model"
        )
    chosen, entries = search.best, candidates.entries
    assert chosen is not None
    if step.max_drop is not None:
        _warn_of_doubt(candidates, chosen, step.max_drop)
    frontier = [entry for entry in entries if entry is chosen or not _is_beaten(entry, entries)]
    frontier.sort(key=lambda entry: entry.candidate.speedup)
    models = [_derived(e.draft.model) if e.draft.recipe else deepcopy(model) for e in frontier]
    for index, each in enumerate(models):
        reporter.offer(index, each)
    return models[frontier.index(chosen)], CompressResult(
        split=candidates.evaluator.split.name,
        images=len(candidates.evaluator.split),
        confidence=candidates.evaluator.confidence,
        chosen=chosen.candidate,
        frontier=tuple(entry.candidate for entry in frontier),
        tried=tuple(candidates.tried),
        savings=_savings(chosen.draft),
        savings_unit=candidates.meter.units[0],
        changes={stage.kind: stage.change for stage in chosen.draft.stages},
        unused=_unused(candidates, chosen.draft),
    )


def interrupted(best: Model) -> Interrupted:
    return Interrupted(best, lambda folder: deliver(best, folder).files)


def _derived(model: Model) -> Model:
    model.card = model.card.model_copy(update={"weights": "derived"})
    return model


def _savings(draft: Draft) -> dict[str, float]:
    """What each stage took off the cost that the one before it left, over their total."""
    left = [1.0, *(stage.share for stage in draft.stages)]
    saved = {s.kind: max(0.0, was - s.share) for was, s in zip(left, draft.stages, strict=False)}
    return {kind: share / (sum(saved.values()) or 1) for kind, share in saved.items()}


def _unused(candidates: Candidates, chosen: Draft) -> dict[str, str]:
    planner, reasons = candidates.planner, {}
    for kind in get_args(CutKind):
        if kind in planner.unused:
            reasons[kind] = planner.unused[kind]
            if kind in (candidates.step.cuts or ()):
                candidates.reporter.warn(f"`cuts` names {kind}, which went unused: {reasons[kind]}")
        elif kind not in planner.curves:
            reasons[kind] = "the search ended before it was tried"
        elif all(stage.kind != kind for stage in chosen.stages):
            reasons[kind] = "it was tried, and lost too much for what it saved"
    return reasons


def _is_beaten(entry: Entry, entries: list[Entry]) -> bool:
    ours = entry.candidate
    others = (other.candidate for other in entries)
    return any(other.speedup > ours.speedup and other.drop <= ours.drop for other in others)


def _warn_of_doubt(candidates: Candidates, chosen: Entry, max_drop: float) -> None:
    count, (low, high) = len(candidates.evaluator.split), chosen.candidate.interval
    if not chosen.candidate.recipe:
        candidates.reporter.warn(
            f"no faster model was found within a drop of {max_drop:g}, so the model is unchanged; "
            "see the frontier for what a larger drop would give"
        )
    narrowest = min(
        (e.candidate.interval[1] - e.candidate.interval[0] for e in candidates.entries[1:]),
        default=0,
    )
    if max(high - low, narrowest) / 2 > max_drop:
        candidates.reporter.warn(
            f"{count} samples are too few to judge a drop of {max_drop:g}, which they measure to "
            f"±{max(high - low, narrowest) / 2:.4f}; give a larger validation split"
        )
    elif high > max_drop:
        candidates.reporter.warn(
            f"the drop is {chosen.candidate.drop:.4f} on {count} samples, but may be as much as "
            f"{high:.4f}; set `confidence` to hold that bound to max_drop"
        )
