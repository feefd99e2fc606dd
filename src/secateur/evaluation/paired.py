"""A model's drop in score from a reference on the same samples, with its paired interval."""

import math
from dataclasses import replace

from secateur.context import Context
from secateur.data.feed import Feed
from secateur.data.partition import hold_out
from secateur.data.split import Split
from secateur.evaluation.scoring import evaluation_of
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.metrics import metric_info
from secateur.spec.trials import Score
from secateur.tasks.base import Predictions
from secateur.tasks.metric import Metric

_TRIVIAL = 0.9
_RUINED = 1e6


def set_aside(feed: Feed) -> Split:
    """Images that the user's model has not trained on, and that the report is not scored on.

    Where there are no such images, this takes half of the report's.
    """
    if feed.trainable and feed.holdout.name == "val":
        return feed.holdout
    whole = feed.report
    if whole.count < 2:
        raise InvalidRequestError(
            "dataset: max_drop needs more than one held-out sample to judge by"
        )
    kept, held = hold_out(whole.samples, len(whole) // 2, feed.seed, balanced=True)
    feed.report = replace(whole.of(kept), name=f"{whole.name} (report half)")
    return replace(whole.of(held), name=f"{whole.name} (search half)")


class PairedEvaluator:
    """Compares models with `reference` by the job's metric.

    Where there are no labels, the reference's answers stand for them. If a constant model would
    then pass, or there is no error to be relative to, the outputs themselves are compared.
    """

    def __init__(self, reference: Model, split: Split, confidence: float, context: Context) -> None:
        self.split, self.confidence = split, confidence
        self._reference, self._context = reference, context
        self._before = before = self._evaluate(reference)
        trivial = before.against_input and before.metric.trivial_score() >= _TRIVIAL
        self._by_outputs = trivial or (
            metric_info(before.metric.name).relative
            if before.against_input
            else before.metric.at_chance
        )
        self.metric = self._metric(before).name
        self.against_input = before.against_input or self._by_outputs
        """Whether the scores are of likeness to the reference, and not by labels."""
        if trivial:
            context.reporter.warn(
                "the model gives nearly every sample the same answer, so with no labels a drop is "
                "measured by `output_error`; check its `task`, or give labels"
            )

    def compare(self, model: Model) -> Score:
        """A model whose outputs are not finite has lost everything."""
        before = self._metric(self._before)
        if model is self._reference:
            return Score(score=before.score, drop=0.0, interval=(0.0, 0.0))
        after = self._metric(self._evaluate(model))
        drop, interval = before.drop(after), before.drop_interval(after, self.confidence)
        if not math.isfinite(drop):
            return Score(score=0.0, drop=_RUINED, interval=(_RUINED, _RUINED))
        interval = interval if math.isfinite(sum(interval)) else (drop, drop)
        return Score(score=after.score, drop=drop, interval=interval)

    def _metric(self, evaluation: Predictions) -> Metric:
        return evaluation.fidelity if self._by_outputs else evaluation.metric

    def _evaluate(self, model: Model) -> Predictions:
        span = Span(self._context.reporter, "judging")
        return evaluation_of(model, self.split, self._context.device, span, self._reference)
