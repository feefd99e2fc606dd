"""How much accuracy a model has lost, image for image, and how sure that is."""

from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.context import Context
from secateur.data.feed import IGNORE, Feed, Split
from secateur.data.splits import hold_out
from secateur.evaluation.inference import Predictor, resized
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError

_RESAMPLES = 1000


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
        self._answers: list[Tensor] = []
        self._before = self._marks(reference)

    def verdict(self, model: Model) -> PairedScore:
        before, score = self._before, _score(self._before.sum(0))
        if model is self._reference:
            return PairedScore(score, 0.0, (0.0, 0.0))
        after = self._marks(as_delivered(model))
        interval = _paired_interval if model.card.task == "classification" else _paired_bootstrap
        # Rounded, or a drop of exactly 5 images in 500 could exceed 0.01.
        drop = round(score - _score(after.sum(0)), 12)
        return PairedScore(_score(after.sum(0)), drop, interval(before, after, self.confidence))

    def _marks(self, model: Model) -> NDArray[np.int64]:
        """(images, 3, classes): hits, labels and predictions. A classifier's have one class."""
        marks, span = [], Span(self._context.reporter, "judging")
        sweep = Predictor(model, self._context.device).sweep(self.split, span)
        for index, ((_, labels), logits) in enumerate(sweep):
            if labels is None:
                self._answers += [logits.argmax(1).short()] * (model is self._reference)
                labels = self._answers[index].long()
            answers = resized(logits, labels.shape[1:]).argmax(1)
            if labels.ndim == 1:
                hits = (answers == labels).long()
                marks += list(torch.stack([hits, *[torch.ones_like(hits)] * 2], 1)[..., None].cpu())
            else:
                marks += [
                    _margins(*pair, logits.shape[1]) for pair in zip(labels, answers, strict=True)
                ]
        return torch.stack(marks).numpy()


def _margins(labels: Tensor, answers: Tensor, classes: int) -> Tensor:
    counted = labels != IGNORE
    sets = labels[labels == answers], labels[counted], answers[counted]
    return torch.stack([pixels.bincount(minlength=classes) for pixels in sets]).cpu()


def _score(marks: NDArray[np.int64]) -> float:
    """From marks summed over images: accuracy, or the mean IoU of the classes that occur."""
    hits, labelled, predicted = marks[:, marks[1] > 0]
    union = labelled if marks.shape[1] == 1 else labelled + predicted - hits
    return float(np.mean(hits / union)) if len(hits) else 0.0


def _paired_interval(
    before: NDArray[np.int64], after: NDArray[np.int64], confidence: float
) -> tuple[float, float]:
    """Agresti and Min's, which keeps some width even where no answer has changed."""
    change, images = before[:, 0, 0] - after[:, 0, 0], len(before) + 2
    lost, gained = np.sum(change > 0) + 0.5, np.sum(change < 0) + 0.5
    deviation = np.sqrt(lost + gained - (lost - gained) ** 2 / images) / images
    half = NormalDist().inv_cdf((1 + confidence) / 2) * deviation
    return max(-1.0, (lost - gained) / images - half), min(1.0, (lost - gained) / images + half)


def _paired_bootstrap(
    before: NDArray[np.int64], after: NDArray[np.int64], confidence: float
) -> tuple[float, float]:
    """The pixels of one image are far from independent, so whole images are drawn."""
    draws = np.random.default_rng(0).integers(len(before), size=(_RESAMPLES, len(before)))
    drops = [_score(before[draw].sum(0)) - _score(after[draw].sum(0)) for draw in draws]
    low, high = np.quantile(drops, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
