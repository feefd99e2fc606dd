"""The `compress` step: search, choose, and hand over the frontier."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy

import torch

from secateur.cache import DiskCache
from secateur.channels.scope import analyse_scope
from secateur.compress.builder import RunStep
from secateur.compress.children import serve
from secateur.compress.cuts import LADDERS
from secateur.compress.frontier import candidate, frontier
from secateur.compress.history import earlier_log
from secateur.compress.notes import note_of_rejection, notes_on_doubt, notes_on_time, unused_cuts
from secateur.compress.rounding import precision_of
from secateur.compress.runner import TrialRunner
from secateur.compress.session import SearchSession
from secateur.context import Context
from secateur.evaluation.paired import PairedEvaluator
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered
from secateur.runtimes.export import deliver
from secateur.settings import read_settings
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.errors import Interrupted
from secateur.spec.executors import Executor
from secateur.spec.trials import Trial

_REFUTING_CONFIDENCE = 0.8  # so a trial that just keeps to its drop is refuted one time in ten


def check_compress(step: Compress, context: Context) -> None:
    if step.continue_from:
        earlier_log(step.continue_from, context)


@torch.no_grad()
def compress(
    model: Model, step: Compress, context: Context, run_step: RunStep
) -> tuple[Model, CompressResult]:
    if step.include is not None or step.exclude:
        analyse_scope(model, step)  # refuses a pattern that matches nothing
    if context.parent:
        with closing(DiskCache(read_settings().cache_bytes, context.parent)) as cache:
            serve(context.parent, TrialRunner(model, step, context, run_step, cache))
    with (
        _children(step, context) as executor,
        closing(DiskCache(read_settings().cache_bytes, executor)) as cache,
    ):
        session = SearchSession(model, step, context, run_step, cache, executor)
        try:
            chosen, made = _search(session, model, step.max_drop, context)
        except KeyboardInterrupt as interrupt:
            best = session.strategy.best
            if not (best and best.plan and (built := session.runner.builder.find(best.plan))):
                raise
            raise interrupted(built.model) from interrupt
        for note in notes_on_time(session, step):
            context.reporter.warn(note)
        return _hand_over(session, chosen, made, model, step, context)


@contextmanager
def _children(step: Compress, context: Context) -> Iterator[Executor | None]:
    """They are asked for first, so that they start up while this process does."""
    executor, reporter = context.executor, context.reporter
    if step.workers == 1 or executor is None:
        if step.workers > 1:
            reporter.log("`workers` applies on a service; this process builds every trial")
        yield None
        return
    executor.open(step.workers - 1)
    if reporter.resumed() is None:
        reporter.snapshot(0, dict)  # which is where they start from
    executor.recruit()
    yield executor
    executor.close()


def interrupted(best: Model) -> Interrupted:
    return Interrupted(best, lambda folder: deliver(best, folder).files)


def _search(
    session: SearchSession, dense: Model, max_drop: float | None, context: Context
) -> tuple[Trial, Model]:
    """The best trial. It goes on for as long as the report's samples refute that one's drop."""
    report = context.data.report
    while True:
        session.run()
        best = session.strategy.ranking()[0]
        model = session.runner.builder.build(best.plan).model
        if max_drop is None or not best.plan:
            return best, model
        evaluator = PairedEvaluator(dense, report, _REFUTING_CONFIDENCE, context)
        scored = evaluator.compare(as_delivered(model))
        if min(scored.drop, scored.interval[0]) <= max_drop:
            return best, model
        context.reporter.warn(note_of_rejection(session.log, best, scored.drop, report))
        session.limit((best.divergence or 0.0) * max_drop / scored.drop)


def _hand_over(
    session: SearchSession,
    chosen: Trial,
    model: Model,
    dense: Model,
    step: Compress,
    context: Context,
) -> tuple[Model, CompressResult]:
    strategy, runner = session.strategy, session.runner
    meter, judge, builder = runner.meter, runner.judge, runner.builder
    context.reporter.progress("handing over the candidates", 1)
    points = {id(trial): candidate(trial, meter) for trial in strategy.trials if trial.scored}
    if chosen.plan and not context.readings:  # the job's last timing, which the report gives
        ratio = context.bench.recall(dense, model, "latency").ratio
        timing = {"speedup": 1 / ratio, "latency_ms": ratio * meter.dense_ms}
        points[id(chosen)] = points[id(chosen)].model_copy(update=timing)
    models = {id(t): built.model for t in frontier(strategy) if (built := builder.find(t.plan))}
    models[id(chosen)] = model
    offered = sorted(models, key=lambda key: points[key].speedup)
    for index, key in enumerate(offered):
        models[key] = deepcopy(dense) if models[key] is dense else models[key]
        context.reporter.offer(index, models[key])
    if step.max_drop is not None:
        for note in notes_on_doubt(session.log, chosen, step.max_drop):
            context.reporter.warn(note)
    return models[id(chosen)], CompressResult(
        plan=chosen.plan,
        split=judge.split.name,
        images=judge.split.count,
        confidence=judge.confidence,
        chosen=points[id(chosen)],
        frontier=tuple(points[key] for key in offered),
        tried=tuple(points.values()),
        savings=_savings(chosen, meter.units[0]),
        savings_unit=meter.units[0],
        changes=chosen.changes,
        unused=unused_cuts(session, chosen, step, context.reporter),
        log=session.log,
    )


def _savings(trial: Trial, unit: str) -> dict[str, float]:
    """What each stage took off the cost that the one before it left, over their total."""
    left, saved = 1.0, {}
    for stage in trial.stages:
        kind = stage.kind if stage.kind in LADDERS else precision_of(stage.kind)
        saved[kind], left = max(0.0, left - stage.shares[unit]), stage.shares[unit]
    return {kind: share / (sum(saved.values()) or 1) for kind, share in saved.items()}
