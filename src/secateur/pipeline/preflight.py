"""What can be refused before any step has run."""

from secateur.context import Context
from secateur.evaluation.chance import chance_score
from secateur.evaluation.scoring import Scorer
from secateur.model.module import Model
from secateur.model.readout import as_returned
from secateur.pipeline.end_to_end import check_end_to_end
from secateur.pipeline.steps import STEPS
from secateur.report.wiring import wiring_of
from secateur.spec.errors import MismatchError, SecateurError
from secateur.spec.jobs import Job
from secateur.spec.speed import Target
from secateur.train.checks import check_training


def preflight(job: Job, context: Context) -> None:
    """Refuse now what would otherwise fail only after the steps before it have run."""
    if context.feed and context.feed.objective.metric:
        Scorer(context.feed.report)  # or refuse the metric
    trained = False
    for index, step in enumerate(job.steps):
        try:
            method = STEPS[step.type]
            if method.check_names and not any(s.renames_layers for s in job.steps[:index]):
                method.check_names(context.source, step)
            if method.check:
                method.check(step, context)
            if step.training:
                check_training(step.training, context, after_training=trained)
        except SecateurError as error:
            raise type(error)(f"steps[{index}] ({step.type}): {error}") from None
        trained = trained or step.training is step
    if context.feed and job.changes_model:
        source, split = context.source, context.feed.report
        check_end_to_end(None, source, split, Target(), wiring_of(as_returned(source), split))
    for name in sorted(job.teachers):
        _refuse_chance(context.teachers[name], f"the teacher {name!r}", context)
    first = next((step for step in job.steps if step.changes_model), None)
    if first is None or first.relearns:
        return
    if context.source.card.weights == "given":
        _refuse_chance(context.source, "the model", context)
    # Whoever holds the live module may well be trying things out on an untrained one.
    if context.source.card.weights == "captured" and (
        complaint := _chance_complaint(context.source, "the model", context)
    ):
        context.reporter.warn(complaint)


def _refuse_chance(model: Model, who: str, context: Context) -> None:
    if complaint := _chance_complaint(model, who, context):
        raise MismatchError(complaint)


def _chance_complaint(model: Model, who: str, context: Context) -> str | None:
    if (score := chance_score(model, context)) is None:
        return None
    split = context.data.report
    causes = (
        split.modality.likely_fault(split.lengths),
        "the class order (set `classes` to the names of its outputs)",
    )
    return (
        f"{who} scores at chance on this data ({score:.1%} of each class right, on average). "
        f"The likely causes are {' and '.join(causes)}. If it has yet to learn this data, `train` "
        "it first"
    )
