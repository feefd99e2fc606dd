"""Judging a model in training, on images that it neither trains on nor is reported on."""

import math
import time
from typing import Any

from secateur.context import Context
from secateur.data.batch import Batch
from secateur.evaluation.inference import Predictor, positions
from secateur.evaluation.scoring import Scorer
from secateur.evaluation.teacher import Teacher
from secateur.model.graph import leaves
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.metrics import metric_info
from secateur.spec.training import Criterion, Review
from secateur.tasks import task_of

_MOST_IMAGES, _LEAST_IMAGES, _MOST_PIXELS = 1024, 128, 2**24
_KEPT_BYTES = 2**26


class Holdout:
    """Reviews models on the same images each time.

    A model that arrives trained has often seen these images, and gets them all right whatever has
    been done to it. So it is shown augmented ones, and where there is a `guide` (its teacher, or
    the model it was compressed from) it is judged by its divergence from that.
    A `brief` one is for a run whose reviews choose nothing.
    """

    def __init__(
        self, context: Context, *, guide: Model | None, augment: bool, brief: bool = False
    ) -> None:
        feed = context.data
        # Enough to tell models apart, and few enough to look at after every epoch.
        count = max(_LEAST_IMAGES, min(_MOST_IMAGES, _MOST_PIXELS // positions(feed.card)))
        self._split = feed.holdout.subset(_LEAST_IMAGES if brief else count, context.seed)
        self._task, self._device = task_of(feed.card), context.device
        self._seed = context.seed if augment else None
        self._by_metric = feed.objective.metric is not None
        self._guide = guide and Teacher(guide, feed.card, context.device)
        self.criterion: Criterion = "score" if guide is None or self._by_metric else "divergence"
        self._references: list[Any] = []  # the guide's outputs, as far as they are small
        self.seconds = 0.0
        """About what the next review will take."""

    def review(self, model: Model, iteration: int, span: Span) -> Review | None:
        """How the model does; None where there is nothing to judge it on."""
        task, scorer = self._task, self._scorer()
        divergence, agreed, counted = 0.0, None, 0.0
        sweep = Predictor(model, self._device).sweep(self._split, span, self._seed)
        self.seconds = -time.perf_counter()
        for place, (batch, output) in enumerate(sweep):
            reference = self._reference(batch, place)
            if scorer and (batch.labels is not None or scorer.against_input):
                scorer.add(output, reference, batch)
            if self._guide is not None:
                counts = task.counts(batch).double()
                divergence += float(task.divergence(output, reference, batch).double() @ counts)
                counted += float(counts.sum())
                if (same := task.agreement(output, reference, batch)) is not None:
                    agreed = (agreed or 0) + float(same.double() @ counts)
        self.seconds += time.perf_counter()
        metric = scorer.headline if scorer and scorer.headline.counted else None
        if not counted and metric is None:
            return None
        score = metric.score if metric and math.isfinite(metric.score) else None
        return Review(
            iteration=iteration,
            metric=metric.name if metric and self._by_metric and score is not None else None,
            score=score,
            loss=metric and metric.loss,
            divergence=divergence / counted if counted else None,
            agreement=agreed / counted if counted and agreed is not None else None,
        )

    def _reference(self, batch: Batch, place: int) -> Any:
        if self._guide is None or place < len(self._references):
            return self._guide and self._references[place]
        start, reference = time.perf_counter(), self._guide(batch)
        size = sum(tensor.nbytes for tensor in leaves(reference) if tensor is not None)
        if place == len(self._references) and place * size < _KEPT_BYTES:
            self._references.append(reference)
            self.seconds -= time.perf_counter() - start
        return reference

    def _scorer(self) -> Scorer | None:
        """None where the holdout has no labels, and the job names no metric that needs none."""
        try:
            scorer = Scorer(self._split, headline_only=True)
        except InvalidRequestError:  # only the report's split has the labels that the metric needs
            return None
        return None if scorer.against_input and not self._by_metric else scorer


def merit(review: Review) -> float:
    """Higher is better: by the job's own metric, or else the divergence, or else the score."""
    if review.divergence is not None and review.metric is None:
        return -review.divergence
    return (review.score or 0.0) * (-1 if metric_info(review.metric).lower_is_better else 1)
