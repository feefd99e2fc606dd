"""Detecting a model that scores at chance, or has never been trained."""

import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from secateur.context import Context
from secateur.data.feed import Feed
from secateur.evaluation.inference import positions
from secateur.evaluation.scoring import checksum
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
    skill = _try(model, context)
    return skill.score if skill and skill.at_chance else None


def is_untrained(model: Model, context: Context) -> bool:
    """Whether a model is as it was initialised. The card of a captured module cannot tell."""
    if model.card.weights == "random":
        return True
    scales = [p for name, p in model.named_parameters() if p.ndim == 1 and name.endswith("weight")]
    if not (scales := [scale for scale in scales if len(scale) > 1]):
        return chance_score(model, context) is not None
    if not all(bool((scale == scale[0]).all()) for scale in scales):
        return False
    # Its norms' scales are as they started, but they may have been frozen while the rest learnt.
    means = (tensor for name, tensor in model.tensors().items() if name.endswith("running_mean"))
    has_seen_data = any(bool(mean.any()) for mean in means)
    if (skill := _try(model, context)) is None:
        return not has_seen_data
    return skill.at_chance if has_seen_data else not skill.skilled


@dataclass(frozen=True)
class _Skill:
    score: float
    chance: float
    seen: int

    @property
    def at_chance(self) -> bool:
        noise = math.sqrt(self.chance * (1 - self.chance) / self.seen)
        margin = min(max(self.chance, 3 * noise), 0.2 * (1 - self.chance))
        return self.score < self.chance + margin

    @property
    def skilled(self) -> bool:
        """Far enough from guessing that lucky random weights do not explain it."""
        return self.score > 0.6 + 0.4 * self.chance


# A search asks about its teacher before each recovery.
_tried: WeakKeyDictionary[Feed, dict[tuple[int, ...], _Skill | None]] = WeakKeyDictionary()


def _try(model: Model, context: Context) -> _Skill | None:
    """None where there are too few labelled samples, or the task has no notion of chance."""
    feed = context.feed
    if feed is None or feed.card.num_classes is None:
        return None
    known = _tried.setdefault(feed, {})
    # A cut of pixels or tokens leaves the weights as they are.
    key = checksum(model), context.seed, hash(repr((model.graph.nodes, model.card)))
    if key not in known:
        known[key] = _score_a_few(model, feed, context)
    return known[key]


def _score_a_few(model: Model, feed: Feed, context: Context) -> _Skill | None:
    split = feed.train if feed.trainable else feed.report
    if not split.labelled or len(split) < _FEWEST_IMAGES:
        return None
    most = max(64, min(_MOST_IMAGES, _MOST_PIXELS // positions(feed.card)))
    answer = Teacher(model, feed.card, context.device)
    span, metric, seen = Span(context.reporter, "checking"), task_of(feed.card).metric(), 0
    skill = None
    for batch in split.batches(_FEWEST_IMAGES, seed=context.seed, device=context.device):
        assert batch.labels is not None
        span.report(0)
        labels = batch.labels.where(batch.labels < 0, batch.labels - feed.card.class_offset)
        metric.add(answer(batch), replace(batch, labels=labels))
        seen += len(batch)
        scores = metric.against_chance()
        skill = _Skill(*scores, seen) if scores else None
        # Most models show within a batch or two that they are far from guessing.
        if seen >= most or (seen > _FEWEST_IMAGES and skill and skill.skilled):
            break
    return skill
