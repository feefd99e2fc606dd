"""Detecting a model that scores at chance, or has never been trained."""

import math
from dataclasses import replace

from secateur.context import Context
from secateur.evaluation.inference import positions
from secateur.evaluation.teacher import Teacher
from secateur.model.module import Model
from secateur.span import Span
from secateur.tasks import task_of

_FEWEST_IMAGES = 16
_MOST_IMAGES, _MOST_PIXELS = 512, 2**23


def chance_score(model: Model, context: Context) -> float | None:
    """The share that the model gets right, where that is no better than guessing.

    None where it is better, or where there are too few labelled samples to tell.
    """
    feed = context.feed
    if feed is None:
        return None
    split = feed.train if feed.trainable else feed.report
    if not split.labelled or len(split) < _FEWEST_IMAGES:
        return None
    most = max(64, min(_MOST_IMAGES, _MOST_PIXELS // positions(feed.card)))
    answer = Teacher(model, feed.card, context.device)
    span, metric, seen = Span(context.reporter, "checking"), task_of(feed.card).metric(), 0
    for batch in split.batches(_FEWEST_IMAGES, seed=context.seed, device=context.device):
        assert batch.labels is not None
        span.report(0)
        labels = batch.labels.where(batch.labels < 0, batch.labels - feed.card.class_offset)
        metric.add(answer(batch), replace(batch, labels=labels))
        seen += len(batch)
        score, chance = metric.against_chance() or (0.0, 0.0)
        # Most models show within a batch or two that they are far from guessing.
        if seen > _FEWEST_IMAGES and score > 0.6 + 0.4 * chance:
            return None
        if seen >= most:
            break
    noise = math.sqrt(chance * (1 - chance) / seen)
    margin = min(max(chance, 3 * noise), 0.2 * (1 - chance))
    return score if score < chance + margin else None


def is_untrained(model: Model, context: Context) -> bool:
    """Whether a model is as it was initialised. The card of a captured module cannot tell."""
    if model.card.weights == "random":
        return True
    scales = [p for name, p in model.named_parameters() if p.ndim == 1 and name.endswith("weight")]
    if scales := [scale for scale in scales if len(scale) > 1]:
        return all(bool((scale == scale[0]).all()) for scale in scales)
    return chance_score(model, context) is not None
