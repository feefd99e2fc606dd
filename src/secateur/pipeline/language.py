"""Running a job on a language model: the same steps, events and result, with no graph."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from secateur.data.dataset import Dataset
from secateur.data.feed import dataset_notes
from secateur.data.objective import Objective
from secateur.data.summary import NO_LABELS
from secateur.language.context import Journal, LanguageContext
from secateur.language.corpus import OWN_TEXT, Passages
from secateur.language.delivery import interrupted
from secateur.language.evaluation import generations, measures
from secateur.language.model import LanguageModel
from secateur.language.runtimes import runtime_for
from secateur.language.scoring import METRICS, DecoderScorer
from secateur.language.snapshots import DecoderPacking
from secateur.language.steps import check_step, run_step
from secateur.language.timing import request_length, time_requests
from secateur.pipeline.caveats import QUANTIZATION_DROPPED, allowed_drop, missed_drop, overrun
from secateur.pipeline.conclusion import plan_of, with_verdict
from secateur.pipeline.models import AnyModel
from secateur.pipeline.progress import JobReporter
from secateur.pipeline.result import Result
from secateur.pipeline.resume import State
from secateur.pipeline.timing import with_speed
from secateur.report.page import Report
from secateur.report.verdict import describe_loss
from secateur.settings import read_settings
from secateur.spec.compression import Compress
from secateur.spec.errors import InvalidRequestError, MismatchError, SecateurError
from secateur.spec.evaluation import Measures
from secateur.spec.events import Event
from secateur.spec.jobs import Job, Outcome
from secateur.spec.metrics import metric_info
from secateur.spec.previews import Previews
from secateur.spec.quantization import Quantize
from secateur.spec.speed import Speed


def execute_on_decoder(
    job: Job,
    model: LanguageModel,
    dataset: Dataset | None,
    teachers: Mapping[str | None, AnyModel],
    device: torch.device,
    on_event: Callable[[Event], None],
    resume: Path | None,
    objective: Objective,
) -> Result:
    """Under None in `teachers` is the model before any compression, which may be `model`."""
    runtime = runtime_for(model, job.target, device)
    loads = all(kind in runtime.types_for(model, name) for name, kind in model.types.items())
    given = replace(model if loads else model.in_float(), runtime=runtime.target.runtime)
    packing, source = DecoderPacking(given), given.in_float()
    state = State.load(resume, packing) if resume else State(given, packing)
    reporter = JobReporter(job, state, on_event)
    context = LanguageContext(
        source=source,
        teachers={n: source if t is model else _teacher(n, t) for n, t in teachers.items()},
        corpus=Passages(source, dataset, job.seed, device, reporter),
        runtime=runtime,
        metric=_metric(objective),
        seed=job.seed,
        device=device,
        reporter=reporter,
    )
    if not resume:
        _preflight(job, given, context)
        if not loads:
            reporter.warn(
                "The target cannot load the input's types, so its float weights stand for it."
            )
    for index in range(len(state.results), len(job.steps)):
        step, start = job.steps[index], time.perf_counter()
        reporter.start_step(index)
        journal = Journal(**state.partial or {})
        state.model, result = run_step(state.model, step, replace(context, journal=journal))
        state.results.append(result.model_copy(update={"seconds": time.perf_counter() - start}))
        reporter.finish_step()
    try:
        outcome, shown = _conclude(job, given, state, context)
    except KeyboardInterrupt as error:  # only the last scoring and timing are lost
        if job.changes_model:
            raise interrupted(state.model) from error
        raise
    return Result(
        model=state.model,
        outcome=outcome,
        models=tuple(reporter.offered),
        _report=Report(
            job.model_copy(update={"target": runtime.target}), outcome, shown, reporter.points
        ),
        _ancestor=context.teachers[None] if job.changes_model else None,
    )


def _teacher(name: str | None, model: AnyModel) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        raise MismatchError(
            f"teacher: {name!r} is no language model; give one with the same tokens"
        )
    return model.in_float()


def _metric(objective: Objective) -> str:
    metric = objective.metric or METRICS[0]
    if objective.loss or not isinstance(metric, str) or metric not in METRICS:
        raise InvalidRequestError(
            f"metric: a language model is judged by {', '.join(METRICS)}; give one of those, "
            "and no `loss`"
        )
    return metric


def _preflight(job: Job, given: LanguageModel, context: LanguageContext) -> None:
    """Refuse now what would otherwise fail only after the steps before it have run."""
    corpus, runtime, warn = context.corpus, context.runtime, context.reporter.warn
    for index, step in enumerate(job.steps):
        try:
            check_step(
                given, step, context, as_given=not any(s.changes_model for s in job.steps[:index])
            )
        except SecateurError as error:
            raise type(error)(f"steps[{index}] ({step.type}): {error}") from None
    request_length(given, job.target.length)
    for note in dataset_notes(corpus.dataset.summary) if corpus.dataset else ():
        if note != NO_LABELS:  # each token is the label of those before it
            warn(note)
    if runtime.installed or (job.require and job.require.speedup):
        runtime.check()
    else:
        warn(
            f"{runtime.target.runtime} is not on the path, so the file was scored by simulation, "
            "and was not timed."
        )
    if corpus.report_split == OWN_TEXT:
        warn("With no data, it was calibrated and scored on text that the model wrote itself.")
    else:
        corpus.scored(count=1)
        if job.changes_model and not corpus.can_learn:
            warn("The data has no training texts, so it was calibrated on the model's own.")
    if given.rounded and job.changes_model and not isinstance(job.steps[-1], Quantize | Compress):
        warn(QUANTIZATION_DROPPED)
    runtime.admit(given)


def _conclude(
    job: Job, given: LanguageModel, state: State[LanguageModel], context: LanguageContext
) -> tuple[Outcome, Previews]:
    made, runtime, shown = state.model, context.runtime, Previews()
    if job.changes_model:
        judge = DecoderScorer(
            context.source, context.corpus.scored(), context.device, context.part(0, 0.3).reporter
        )
        was = judge.score(
            given, context.part(0.3, 0.5).reporter, runtime if given.rounded else None
        )
        now = judge.score(made, context.part(0.5, 0.9).reporter, runtime)
        before, after = measures(given, was, context), measures(made, now, context, before=was)
        shown = Previews(card=made.card, generations=generations(given, made, context))
    else:
        before = after = Measures.model_validate(dict(state.results[-1]))
    dataset = context.corpus.dataset
    seen = {"maybe_seen": bool(dataset and dataset.summary.unsplit) and not after.against_input}
    before, after = before.model_copy(update=seen), after.model_copy(update=seen)
    outcome = Outcome(
        before=before, after=after, steps=state.results, plan=list(plan_of(job, state.results))
    )
    wanted = job.changes_model or (job.require and job.require.speedup)
    if wanted and runtime.installed and read_settings().timing_seconds:
        outcome = _timed(outcome, given, made, context)
    context.reporter.progress("done", 1)
    # A search's budget is of the quantised input, and any other step's of its float weights.
    searched = any(isinstance(step, Compress) for step in job.steps)
    late = overrun(job, outcome, against_float=bool(given.rounded) and not searched)
    told = {"warnings": (*_losses(job, outcome), *late), "notes": tuple(state.notes)}
    return with_verdict(outcome.model_copy(update=told), job), shown


def _timed(
    outcome: Outcome, given: LanguageModel, made: LanguageModel, context: LanguageContext
) -> Outcome:
    runtime, (latency, before, after) = context.runtime, time_requests(given, made, context)
    sides = {
        "before": outcome.before.model_copy(update={"throughput": before}),
        "after": outcome.after.model_copy(update={"throughput": after}),
    }
    speed = Speed(
        target=runtime.target,
        hardware=runtime.hardware,
        runtime=f"{runtime.target.runtime} {runtime.version}",
        speedup=1 / latency.ratio,
        latency=latency,
    )
    return with_speed(outcome.model_copy(update=sides), speed)


def _losses(job: Job, outcome: Outcome) -> Iterator[str]:
    before, after = outcome.before, outcome.after
    info, allowed = metric_info(after.metric), allowed_drop(job) or 0
    yield from missed_drop(job, outcome)
    if (after.drop or 0) > max(
        info.large_unlabelled if after.metric == "agreement" else info.large, allowed
    ):
        yield f"A large loss: {describe_loss(before, after)}."
    elif job.changes_model and (kl := after.metrics["kl"]) > max(metric_info("kl").large, allowed):
        yield f"A large change: its KL divergence from the input is {kl:.2f}."
