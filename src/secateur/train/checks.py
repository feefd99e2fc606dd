"""What can be refused before a training step starts."""

import pickle

import torch

from secateur.context import Context
from secateur.data.distortions import Distortion
from secateur.data.stream_split import StreamSplit
from secateur.evaluation.inference import Predictor
from secateur.evaluation.teacher import alignment
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.training import Distill, Training
from secateur.tasks import task_of
from secateur.tasks.base import map_tensors
from secateur.train.optimizer import frozen_layers, layer_rates
from secateur.train.replicas import check_devices


def check_training(step: Training, context: Context, *, after_training: bool) -> None:
    """Refuse a training step that is bound to fail.

    `after_training` says whether an earlier step of the job trains the model.
    """
    model, card = context.source, context.data.card
    check_devices(context.device, context.devices)
    # These three are called for their errors alone.
    frozen_layers(model, step)
    layer_rates(model, step)
    task_of(card).for_training(step, None)
    _check_labels(step, context)
    if isinstance(step.augment, Distortion) and (
        card.task_info.dense or card.task_info.numeric or not card.takes_images
    ):
        raise InvalidRequestError(
            f"augment: {step.augment.type!r} is for classifiers of images; write true instead"
        )
    if isinstance(step.augment, Distortion) and isinstance(context.data.train, StreamSplit):
        raise InvalidRequestError(
            "augment: a torch dataset is augmented by its own transforms; leave it out"
        )
    if context.data.objective.loss:
        _check_loss(context)
    if step.mixup and any(each.dtype != "float32" or each.mask for each in card.signature):
        raise InvalidRequestError("mixup: token ids and masks cannot be blended; leave it out")
    if isinstance(step, Distill):
        _check_teacher(model, step, context, after_training=after_training)


def _check_loss(context: Context) -> None:
    """Try the user's loss on one batch."""
    loss, batch = context.data.objective.loss, next(context.data.train.batches(2))
    assert loss is not None
    output = Predictor(context.source, torch.device("cpu"))(batch)
    try:
        value = loss(
            map_tensors(lambda x: x.requires_grad_(x.is_floating_point()), output), batch.labels
        ).mean()
        value.backward()
        if context.devices > 1:
            pickle.dumps(loss)
    except Exception as error:  # the user's code may raise anything
        raise InvalidRequestError(
            f"loss: it raised {type(error).__name__}: {error!s:.200}; it is called with a batch's "
            "outputs and labels, and must give a tensor that has a gradient. For several devices "
            "it must also be importable"
        ) from error
    if not value.isfinite():
        raise InvalidRequestError(
            f"loss: it gave {value.item()} on the first batch; keep it finite"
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
        alignment(context.teachers[step.teacher].card, context.data.card)


def _check_labels(step: Training, context: Context) -> None:
    feed = context.data
    if feed.train.labelled:
        return
    if feed.objective.loss:
        raise InvalidRequestError("loss: the training samples have no labels; give labelled ones")
    if not isinstance(step, Distill) and not feed.card.task_info.learns:
        raise InvalidRequestError(
            f"the task {feed.card.task or 'outputs'} has no loss on labels; use `distill`, state "
            "another `task` for the model, or in Python give a `loss`"
        )
    if not isinstance(step, Distill):
        raise InvalidRequestError(
            "the training images have no labels; give labelled ones, or use `distill`"
        )
    if step.teacher_weight not in (None, 1):
        raise InvalidRequestError(
            "teacher_weight: the training images have no labels; leave it out, or write 1"
        )
