"""A job's evidence, once its steps have run: scores, speed, the last check and the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from secateur.condense.step import headline
from secateur.context import Context
from secateur.evaluation.measures import measure
from secateur.model.module import Model
from secateur.model.readout import as_returned
from secateur.pipeline.binding import otherwise_deployed
from secateur.pipeline.caveats import Caveats, is_trained_here
from secateur.pipeline.end_to_end import DeployedFile, check_end_to_end
from secateur.pipeline.resume import State
from secateur.pipeline.timing import measure_speed, with_sizes, with_speed
from secateur.quantize.int8 import as_delivered
from secateur.report import previews
from secateur.report.verdict import judge
from secateur.report.wiring import wiring_of
from secateur.runtimes.onnx_export import with_fixed_batch
from secateur.runtimes.ort import deployed_file
from secateur.spec.base import Plan
from secateur.spec.condensation import Condense, CondenseResult
from secateur.spec.errors import ExportError
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.jobs import Job, Outcome, StepResult
from secateur.spec.previews import Previews
from secateur.spec.quantization import file_name


class Conclusion(NamedTuple):
    model: Model | None
    """As it is delivered."""
    outcome: Outcome
    previews: Previews


def conclude(job: Job, context: Context, state: State[Model], given: Model | None) -> Conclusion:
    """`given` is the job's input as the user gave it, with any quantised form."""
    if given is None and isinstance(only := state.results[0], CondenseResult):
        before, after = headline(only)
        outcome = Outcome(before=before, after=after, steps=state.results, notes=state.notes)
        return Conclusion(None, with_verdict(outcome, job), Previews())
    source = context.source
    if given is not None and job.changes_model:
        source = otherwise_deployed(given, source, job.target)
    made, original = as_returned(state.model), as_returned(source)
    scored, against = as_delivered(state.model), replace(context, source=as_delivered(source))
    before, after = _measures(job, against, scored, state)
    plan = plan_of(job, state.results)
    outcome = Outcome(before=before, after=after, steps=state.results, plan=list(plan))

    if state.compressed or (job.require and job.require.speedup):
        outcome = with_speed(outcome, measure_speed(job, made, replace(context, source=original)))
    shown = Previews()
    if job.changes_model:
        wiring = wiring_of(made, context.feed.report if context.feed else None)
        shown = previews.of_change(scored, against).model_copy(update={"wiring": wiring})
        if context.feed:
            # A job that times nothing need not have the target's GPU.
            target = job.target if job.meters else job.target.model_copy(update={"device": "cpu"})
            check_end_to_end(_file(made, after), scored, context.feed.report, target, wiring)
    if state.compressed or job.require or source.quantization:
        outcome = with_sizes(outcome, original, made)
    warnings = tuple(Caveats(job, against, scored, outcome))
    context.reporter.progress("done", 1)
    outcome = outcome.model_copy(update={"warnings": warnings, "notes": tuple(state.notes)})
    return Conclusion(made, with_verdict(outcome, job), shown)


def _measures(
    job: Job, context: Context, scored: Model, state: State[Model]
) -> tuple[Measures, Measures]:
    feed, source = context.feed, context.source

    def measured(model: Model) -> Measures:
        return measure(
            model,
            feed.report if feed else None,
            device=context.device,
            reporter=context.reporter,
            reference=source,
            relearnt=is_trained_here(job, source),
        )

    looks = [result for result in state.results if isinstance(result, EvaluateResult)]
    if looks and not job.changes_model:  # report what was asked for, and score no more
        before = after = Measures.model_validate(dict(looks[-1]))
    else:
        before, after = measured(source), measured(scored)
    unsplit = feed is not None and feed.dataset.summary.unsplit
    seen = {"maybe_seen": unsplit and source.card.weights != "random" and not after.against_input}
    return before.model_copy(update=seen), after.model_copy(update=seen)


def _file(model: Model, after: Measures) -> DeployedFile | None:
    """None where ONNX cannot express the model, which its delivery says."""
    try:
        content = with_fixed_batch(deployed_file(model), model.card)
    except ExportError:
        return None
    if (form := model.quantization) is None:
        return DeployedFile(file_name(None), content)
    return DeployedFile(file_name(form.precision), content, after.output_error or 0.0)


def plan_of(job: Job, results: Sequence[StepResult]) -> Plan:
    """The steps that bear on the model, each as it was settled."""
    if not job.changes_model:
        return ()
    steps = [
        each
        for step, result in zip(job.steps, results, strict=True)
        if step.changes_model or isinstance(step, Condense)
        for each in ((step.plain(),) if result.plan is None else result.plan)
    ]
    # A search may leave the model as it was, and a job needs a step.
    return tuple(steps) or (Evaluate().plain(),)


def with_verdict(outcome: Outcome, job: Job) -> Outcome:
    if job.require:
        unmet = tuple(job.require.unmet(outcome.after, outcome.speed))
        outcome = outcome.model_copy(update={"accepted": not unmet, "unmet": unmet})
    return outcome.model_copy(update={"verdict": str(judge(outcome, changed=job.changes_model))})
