"""Judging a model in training, on images that it neither trains on nor is reported on."""

from secateur.context import Context
from secateur.evaluation.inference import Predictor, positions
from secateur.evaluation.teacher import Teacher
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.training import Criterion, Review
from secateur.tasks import task_of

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
        self._task, self._device = task_of(feed.card), context.device
        self._seed = context.seed if augment else None
        self._guide = guide and Teacher(guide, feed.card, context.device)
        self.criterion: Criterion = "score" if guide is None else "divergence"

    def review(self, model: Model, iteration: int, span: Span) -> Review | None:
        """How the model does; None where there is nothing to judge it on."""
        task = self._task
        metric, divergence, agreed, counted = task.metric(), 0.0, None, 0.0
        for batch, output in Predictor(model, self._device).sweep(self._split, span, self._seed):
            if batch.labels is not None:
                metric.add(output, batch)
            if self._guide is not None:
                reference, counts = self._guide(batch), task.counts(batch).double()
                divergence += float(task.divergence(output, reference, batch).double() @ counts)
                counted += float(counts.sum())
                if (same := task.agreement(output, reference, batch)) is not None:
                    agreed = (agreed or 0) + float(same.double() @ counts)
        if not counted and not metric.counted:
            return None
        return Review(
            iteration=iteration,
            score=metric.score if metric.counted else None,
            loss=metric.loss if metric.counted else None,
            divergence=divergence / counted if counted else None,
            agreement=agreed / counted if counted and agreed is not None else None,
        )


def merit(review: Review) -> float:
    """Higher is better: minus the divergence where there is one, or else the score."""
    return -review.divergence if review.divergence is not None else review.score or 0.0
