"""What can be refused before a training step starts."""

from secateur.context import Context
from secateur.data.distortions import Distortion
from secateur.evaluation.teacher import alignment
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.training import Distill, Training
from secateur.tasks import task_of
from secateur.train.optimizer import frozen_layers, layer_rates
from secateur.train.replicas import check_devices


def check_training(step: Training, context: Context, *, after_training: bool) -> None:
    """`after_training` says whether an earlier step of the job trains the model."""
    model, card = context.source, context.data.card
    check_devices(context.device, context.devices)
    frozen_layers(model, step)
    layer_rates(model, step)
    task_of(card).for_training(step, None)
    _check_labels(step, context)
    if isinstance(step.augment, Distortion) and (card.task_info.dense or len(card.input_size) != 3):
        raise InvalidRequestError(
            f"augment: {step.augment.type!r} is for classifiers of images; write true instead"
        )
    if step.mixup and any(each.dtype != "float32" or each.mask for each in card.signature):
        raise InvalidRequestError("mixup: token ids and masks cannot be blended; leave it out")
    if isinstance(step, Distill):
        _check_teacher(model, step, context, after_training=after_training)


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
        alignment(context.teachers[step.teacher].card, context.data.card)


def _check_labels(step: Training, context: Context) -> None:
    if context.data.train.labelled:
        return
    if not isinstance(step, Distill) and not context.data.card.task_info.labels:
        raise InvalidRequestError(
            "the model's output is neither class scores (N, C) nor a map of them (N, C, H, W), so "
            "it cannot learn from labels; use `distill`"
        )
    if not isinstance(step, Distill):
        raise InvalidRequestError(
            "the training images have no labels; give labelled ones, or use `distill`"
        )
    if step.teacher_weight not in (None, 1):
        raise InvalidRequestError(
            "teacher_weight: the training images have no labels; leave it out, or write 1"
        )
