"""Judging a model in training, on images that it neither trains on nor is reported on."""

import torch

from secateur.context import Context
from secateur.data.feed import IGNORE
from secateur.evaluation.inference import Predictor, positions, resized
from secateur.evaluation.teacher import Teacher
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.training import Criterion, Review
from secateur.tasks.confusion import ConfusionMatrix
from secateur.train.losses import divergence

_MOST_IMAGES, _LEAST_IMAGES, _MOST_PIXELS = 1024, 128, 2**24


class Holdout:
    """Reviews models on the same images each time.

    A model that arrives trained has often seen these images, and gets them all right whatever has
    been done to it. So it is shown augmented ones, and where there is a `guide` (its teacher, or
    the model it was compressed from) it is judged by its divergence from that.
    """

    def __init__(self, context: Context, *, guide: Model | None, augment: bool) -> None:
        feed = context.data
        # Enough to tell models apart, and few enough to look at after every epoch.
        count = max(_LEAST_IMAGES, min(_MOST_IMAGES, _MOST_PIXELS // positions(feed.card)))
        self._split = feed.holdout.subset(count, context.seed)
        self._device = context.device
        self._seed = context.seed if augment else None
        self._guide = guide and Teacher(guide, feed.card, context.device)
        self.criterion: Criterion = "score" if guide is None else "divergence"

    def review(self, model: Model, iteration: int, span: Span) -> Review | None:
        """How the model does; None where there is nothing to judge it on."""
        tally, gaps, agreed, counted = ConfusionMatrix(), 0.0, 0, 0
        for batch, logits in Predictor(model, self._device).sweep(self._split, span, self._seed):
            if batch.labels is not None:
                logits = resized(logits, batch.labels.shape[1:])
                tally.add(logits, batch.labels)
            if self._guide is not None:
                taught = resized(self._guide(batch.images), logits.shape[2:])
                logits = logits[:, -taught.shape[1] :]
                gap = divergence(logits, taught)
                counts = (
                    torch.ones_like(gap).bool() if batch.labels is None else batch.labels != IGNORE
                )
                gaps += gap[counts].double().sum().item()
                agreed += int((logits.argmax(1) == taught.argmax(1))[counts].sum())
                counted += int(counts.sum())
        if not counted and not tally.counted:
            return None
        return Review(
            iteration=iteration,
            score=tally.score if tally.counted else None,
            loss=tally.loss if tally.counted else None,
            divergence=gaps / counted if counted else None,
            agreement=agreed / counted if counted else None,
        )


def merit(review: Review) -> float:
    """The more, the better, by the holdout's criterion."""
    return -review.divergence if review.divergence is not None else review.score or 0.0
