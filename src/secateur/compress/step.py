"""The `compress` step: search, choose, and hand over the frontier."""

from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy

import torch

from secateur.cache import DiskCache
from secateur.channels.scope import analyse_scope
from secateur.compress.builder import RunStep
from secateur.compress.cuts import LADDERS
from secateur.compress.frontier import candidate, frontier
from secateur.compress.history import earlier_log
from secateur.compress.rounding import precision_of
from secateur.compress.session import SearchSession
from secateur.context import Context
from secateur.evaluation.paired import PairedEvaluator
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered
from secateur.runtimes.export import deliver
from secateur.settings import read_settings
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.errors import Interrupted
from secateur.spec.events import Reporter
from secateur.spec.trials import Trial

_LATE, _EARLY = 1.15, 0.6  # shares of the allowance, at which the search's end is worth a note


def check_compress(step: Compress, context: Context) -> None:
    if step.continue_from:
        earlier_log(step.continue_from, context)


@torch.no_grad()
def compress(
    model: Model, step: Compress, context: Context, run_step: RunStep
) -> tuple[Model, CompressResult]:
    if step.include is not None or step.exclude:
        analyse_scope(model, step)  # refuses a pattern that matches nothing
    with closing(DiskCache(read_settings().cache_bytes)) as cache:
        session = SearchSession(model, step, context, run_step, cache)
        try:
            session.run()
        except KeyboardInterrupt as interrupt:
            best = session.strategy.best
            if not (best and best.plan and (built := session.builder.find(best.plan))):
                raise
            raise interrupted(built.model) from interrupt
        for note in _notes_on_time(session, step):
            context.reporter.warn(note)
        return _hand_over(session, model, step, context)


def interrupted(best: Model) -> Interrupted:
    return Interrupted(best, lambda folder: deliver(best, folder).files)


def _hand_over(
    session: SearchSession, dense: Model, step: Compress, context: Context
) -> tuple[Model, CompressResult]:
    strategy, meter, judge = session.strategy, session.meter, session.judge
    chosen, model = _choose(session, dense, step, context)
    points = {id(trial): candidate(trial, meter) for trial in strategy.trials if trial.scored}
    if chosen.plan and not context.readings:  # the job's last timing, which the report gives
        ratio = context.bench.recall(dense, model, "latency").ratio
        timing = {"speedup": 1 / ratio, "latency_ms": ratio * meter.dense_ms}
        points[id(chosen)] = points[id(chosen)].model_copy(update=timing)
    models = {
        id(t): built.model for t in frontier(strategy) if (built := session.builder.find(t.plan))
    }
    models[id(chosen)] = model
    offered = sorted(models, key=lambda key: points[key].speedup)
    for index, key in enumerate(offered):
        models[key] = deepcopy(dense) if models[key] is dense else models[key]
        context.reporter.offer(index, models[key])
    if step.max_drop is not None:
        _warn_of_doubt(session, chosen, step.max_drop, context.reporter)
    return models[id(chosen)], CompressResult(
        plan=chosen.plan,
        split=judge.split.name,
        images=len(judge.split),
        confidence=judge.confidence,
        chosen=points[id(chosen)],
        frontier=tuple(points[key] for key in offered),
        tried=tuple(points.values()),
        savings=_savings(chosen, meter.units[0]),
        savings_unit=meter.units[0],
        changes=chosen.changes,
        unused=_unused(session, chosen, step, context.reporter),
        log=session.log,
    )


def _choose(
    session: SearchSession, dense: Model, step: Compress, context: Context
) -> tuple[Trial, Model]:
    """The best trial, unless the report's samples show beyond doubt that it loses too much."""
    report, lost = context.data.report, float("inf")
    for trial in session.strategy.ranking():
        if (trial.divergence or 0.0) >= lost:
            continue  # it is no safer than one that was rejected
        model = session.builder.build(trial.plan).model
        if step.max_drop is None or not trial.plan:
            break
        scored = PairedEvaluator(dense, report, 0.95, context).compare(as_delivered(model))
        if scored.interval[0] <= step.max_drop:
            break
        lost = trial.divergence or 1e-30
        context.reporter.warn(
            f"a model that was {1 / trial.shares['latency']:.2f} times as fast kept to max_drop in "
            f"the search, but lost {scored.drop:.4f} on the report's samples. Those were used to "
            "reject it, and a safer one is delivered"
        )
    return trial, model


def _notes_on_time(session: SearchSession, step: Compress) -> Iterator[str]:
    taken, best = session.deadline.elapsed / 60, session.strategy.best
    if taken > _LATE * step.minutes:
        yield (
            f"the search ran over its {step.minutes:g} minutes, since it had no sound model by "
            "then; allow more `minutes`"
        )
    if session.hurried:
        yield (
            f"the search was cut short at {step.minutes:g} minutes; to find a better model, go on "
            "with `continue_from`"
        )
    elif taken < _EARLY * step.minutes and best and best.plan:
        helps = ["more training samples, which need no labels"]
        helps += ["`int8`"] * (not step.int8) + ["more `cuts`"] * (step.cuts is not None)
        helps += ["more `epochs`"] * (step.epochs is not None)
        yield f"the search ended early, since more time would buy little; try {', or '.join(helps)}"


def _savings(trial: Trial, unit: str) -> dict[str, float]:
    """What each stage took off the cost that the one before it left, over their total."""
    left, saved = 1.0, {}
    for stage in trial.stages:
        kind = stage.kind if stage.kind in LADDERS else precision_of(stage.kind)
        saved[kind], left = max(0.0, left - stage.shares[unit]), stage.shares[unit]
    return {kind: share / (sum(saved.values()) or 1) for kind, share in saved.items()}


def _unused(
    session: SearchSession, chosen: Trial, step: Compress, reporter: Reporter
) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for kind in (kind for kind in LADDERS if kind not in chosen.design.levels):
        tried = [t for t in session.log.trials if kind in t.design.levels and t.stages]
        if reason := step.ruled_out.get(kind) or session.log.inapplicable.get(kind):
            if kind in (step.cuts or ()):
                reporter.warn(f"`cuts` names {kind}, which went unused: {reason}")
        elif any(trial.divergence is not None for trial in tried):
            reason = "it was tried, and lost too much for what it saved"
        elif tried:
            reason = "it saves too little"
        reasons[kind] = reason or "the search ended before it was tried"
    return reasons


def _warn_of_doubt(
    session: SearchSession, chosen: Trial, max_drop: float, reporter: Reporter
) -> None:
    assert chosen.scored
    count, (low, high) = len(session.judge.split), chosen.scored.interval
    if not chosen.plan:
        reporter.warn(
            f"no faster model was found within a drop of {max_drop:g}, so the model is unchanged; "
            "see the frontier for what a larger drop would give"
        )
    intervals = (trial.scored.interval for trial in session.log.trials[1:] if trial.scored)
    error = max(high - low, min((most - least for least, most in intervals), default=0)) / 2
    if error > max_drop:
        reporter.warn(
            f"{count} samples are too few to judge a drop of {max_drop:g}, which they measure to "
            f"±{error:.4f}; give a larger validation split"
        )
    elif high > max_drop:
        reporter.warn(
            f"the drop is {chosen.scored.drop:.4f} on {count} samples, but may be as much as "
            f"{high:.4f}; set `confidence` to hold that bound to max_drop"
        )
