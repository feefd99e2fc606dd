"""A model's drop in score from a reference on the same samples, with its paired interval."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from secateur.context import Context
from secateur.data.feed import Feed, Split
from secateur.data.splits import hold_out
from secateur.evaluation.inference import Predictor
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.tasks import task_of
from secateur.tasks.metric import Metric


class PairedScore(NamedTuple):
    score: float
    drop: float
    interval: tuple[float, float]


def set_aside(feed: Feed) -> Split:
    """Images that the user's model has not trained on, and that the report is not scored on.

    Where there are no such images, this takes half of the report's.
    """
    if feed.trainable and feed.holdout.name == "val":
        return feed.holdout
    whole = feed.report
    if len(whole) < 2:
        raise InvalidRequestError(
            "dataset: max_drop needs more than one held-out image to judge by"
        )
    kept, held = hold_out(whole.samples, len(whole) // 2, feed.seed, balanced=True)
    feed.report = replace(whole, name=f"{whole.name} (report half)", indices=kept)
    return replace(whole, name=f"{whole.name} (search half)", indices=held)


class PairedEvaluator:
    """Compares models with `reference`. Where there are no labels, its answers stand for them."""

    def __init__(self, reference: Model, split: Split, confidence: float, context: Context) -> None:
        self.split, self.confidence = split, confidence
        self._reference, self._context = reference, context
        self._task = task_of(split.card)
        self._labels: list[Tensor] = []  # the reference's answers, where they stand for labels
        self._before = self._metric(reference)

    def compare(self, model: Model) -> PairedScore:
        before = self._before
        if model is self._reference:
            return PairedScore(before.score, 0.0, (0.0, 0.0))
        after = self._metric(model)
        # Rounded, or a drop of exactly 5 images in 500 could exceed 0.01.
        drop = round(before.score - after.score, 12)
        return PairedScore(after.score, drop, before.drop_interval(after, self.confidence))

    def _metric(self, model: Model) -> Metric:
        metric, span = self._task.metric(), Span(self._context.reporter, "judging")
        sweep = Predictor(model, self._context.device).sweep(self.split, span)
        for index, (batch, output) in enumerate(sweep):
            if batch.labels is None:
                if model is self._reference:
                    self._labels.append(self._task.as_labels(output, batch).cpu())
                batch = replace(batch, labels=self._labels[index].to(self._context.device))
            metric.add(output, batch)
        return metric
