"""What can be refused before any step has run."""

from secateur.channels.columns import column_norms
from secateur.channels.scope import analyse_scope
from secateur.condense.step import check_condense
from secateur.context import Context
from secateur.data.distortions import Distortion
from secateur.evaluation.chance import chance_score
from secateur.evaluation.teacher import class_columns
from secateur.model.module import Model
from secateur.prune.projection import column_counts
from secateur.spec.compression import Compress
from secateur.spec.condensation import Condense
from secateur.spec.decomposition import Decompose
from secateur.spec.errors import InvalidRequestError, MismatchError, SecateurError
from secateur.spec.evaluation import Evaluate
from secateur.spec.jobs import Job
from secateur.spec.masking import Mask
from secateur.spec.patterns import select
from secateur.spec.projection import Project
from secateur.spec.pruning import Prune, Scope
from secateur.spec.quantization import Quantize
from secateur.spec.training import Distill, Train, Training
from secateur.train.optimizer import frozen_layers, layer_rates
from secateur.train.plan import given_class_weights
from secateur.train.replicas import check_devices


def preflight(job: Job, context: Context) -> None:
    """Refuse now what would otherwise fail only after the steps before it have run."""
    trained = False
    for index, step in enumerate(job.steps):
        try:
            # Factors are layers that the input model does not have yet.
            if not any(isinstance(earlier, Decompose | Compress) for earlier in job.steps[:index]):
                _check_names(step, context.source)
            _check_step(step, context, after_training=trained)
        except SecateurError as error:
            raise type(error)(f"steps[{index}] ({step.type}): {error}") from None
        trained = trained or isinstance(step, Training)
    for name in sorted(job.teachers):
        _refuse_chance(context.teachers[name], f"the teacher {name!r}", context)
    first = next((step for step in job.steps if step.changes_model), None)
    relearns = isinstance(first, Train) or (isinstance(first, Distill) and first.teacher)
    if first is None or relearns:
        return
    if context.source.card.weights == "given":
        _refuse_chance(context.source, "the model", context)
    # Whoever holds the live module may well be trying things out on an untrained one.
    if context.source.card.weights == "captured" and (
        complaint := _chance_complaint(context.source, "the model", context)
    ):
        context.reporter.warn(complaint)


def _check_names(step: object, model: Model) -> None:
    if isinstance(step, Project):
        column_counts({name: len(norms) for name, norms in column_norms(model).items()}, step)
    if isinstance(step, Scope) and (step.include or step.exclude):
        analyse_scope(model, step)
    if isinstance(step, Mask | Decompose | Quantize):
        for field in ("include", "exclude", "ranks"):
            select(model.layers(), getattr(step, field, None) or (), field)


def _check_step(step: object, context: Context, *, after_training: bool) -> None:
    model = context.source
    if isinstance(step, Condense):
        check_condense(step, context.data.dataset)
    if isinstance(step, Mask):
        step = step.during
    if isinstance(step, Prune):
        step = step.training
    if isinstance(step, Evaluate | Training | Compress) and model.card.task is None:
        raise InvalidRequestError(
            "the model's output is neither class scores (N, C) nor a map of them (N, C, H, W), so "
            "it can be pruned but neither scored nor trained"
        )
    if isinstance(step, Evaluate) and step.split is not None:
        context.data.split(step.split)
    if isinstance(step, Training):
        _check_training(model, step, context)
    if isinstance(step, Distill):
        _check_teacher(model, step, context, after_training=after_training)


def _check_training(model: Model, step: Training, context: Context) -> None:
    check_devices(context.device, context.devices)
    frozen_layers(model, step)
    layer_rates(model, step)
    given_class_weights(step, context.data.card)
    _check_labels(step, context)
    if isinstance(step.augment, Distortion) and (
        model.card.task != "classification" or len(model.card.input_size) != 3
    ):
        raise InvalidRequestError(
            f"augment: {step.augment.type!r} is for classifiers of images; write true instead"
        )


def _check_teacher(model: Model, step: Distill, context: Context, *, after_training: bool) -> None:
    if step.teacher is None:
        if model.card.weights == "random" and not after_training:
            raise InvalidRequestError(
                "the default teacher is the input model, whose weights are random; name a "
                "trained `teacher`, or put a `train` step first"
            )
    elif step.teacher not in context.teachers:
        raise InvalidRequestError(
            f"teacher: no model called {step.teacher!r} is known; give a model's id, or a Model"
        )
    else:
        class_columns(context.teachers[step.teacher].card, context.data.card)


def _check_labels(step: Training, context: Context) -> None:
    if context.data.train.labelled:
        return
    if not isinstance(step, Distill):
        raise InvalidRequestError(
            "the training images have no labels; give labelled ones, or use `distill`"
        )
    if step.teacher_weight not in (None, 1):
        raise InvalidRequestError(
            "teacher_weight: the training images have no labels; leave it out, or write 1"
        )


def _refuse_chance(model: Model, who: str, context: Context) -> None:
    if complaint := _chance_complaint(model, who, context):
        raise MismatchError(complaint)


def _chance_complaint(model: Model, who: str, context: Context) -> str | None:
    if (score := chance_score(model, context)) is None:
        return None
    card = model.card
    normalisation = "none" if card.mean is None else f"mean {list(card.mean)}, std {card.std}"
    return (
        f"{who} scores at chance on this data ({score:.1%} of each class right, on average). "
        f"The likely causes are the normalisation (now {normalisation}; set `mean` and `std` to "
        "what it was trained with) and the class order (set `classes` to the names of its "
        "outputs). If it has yet to learn this data, `train` it first"
    )
