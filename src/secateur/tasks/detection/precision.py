"""COCO's average precision (Lin et al., "Microsoft COCO"), over objects of all sizes.

pycocotools matches each image's boxes. Its accumulation takes too long to repeat for every
resample of a bootstrap, so `_Ranking` does that with a weight for each image, to the same result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.boxes import CROWD
from secateur.spec.detection import MOST_BOXES
from secateur.spec.evaluation import ClassScore
from secateur.spec.models import Card
from secateur.tasks.confusion import class_name
from secateur.tasks.detection.layouts import Found, detect
from secateur.tasks.metric import Metric, Rows

_RECALLS = np.linspace(0, 1, 101)
_ANY_AREA = [-np.inf, np.inf]
_RESAMPLES = 200


class _Matches(NamedTuple):
    """One image's detections, judged at each of T overlaps."""

    classes: Rows
    scores: Rows
    hits: Rows
    """(D, T)"""
    counted: Rows
    """(D, T): False for a box on a crowd, which is neither right nor wrong."""
    labelled: Rows
    """The class of each label that is no crowd."""


class AveragePrecision(Metric):
    """The mean over the IoUs from 0.5 to 0.95, and over the classes that occur as labels.

    Labels are (N, M, 6), as `data.boxes` gives them. A sample's row is only its number.
    """

    name = "ap"
    overlaps = np.linspace(0.5, 0.95, 10)

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card
        self._images: list[_Matches] = []

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        pairs = zip(detect(output, self._card), batch.labels.cpu().numpy(), strict=True)
        self._images += [_match(found, labels, self.overlaps) for found, labels in pairs]
        vars(self).pop("_ranking", None)
        return torch.arange(len(self._images) - len(batch), len(self._images))

    def score_of(self, rows: Rows) -> float:
        by_class, support = self._ranking.average_precision(rows)
        return float(by_class[support > 0].mean()) if support.any() else np.nan

    def trivial_score(self) -> float:
        """With no box to find, no model could fail."""
        return float(not len(self._ranking.labelled))

    def per_class(self) -> tuple[ClassScore, ...]:
        """Of the classes that occur as labels."""
        by_class, support = self._ranking.average_precision(self.rows)
        others = dict.fromkeys(["precision", "recall", "f1", "iou"])
        return tuple(
            ClassScore(
                index=index,
                name=class_name(self._card, index),
                support=int(support[index]),
                ap=float(by_class[index].mean()),
                **others,
            )
            for index in support.nonzero()[0].tolist()
        )

    def breakdown(self, card: Card) -> dict[str, Any]:
        return {"per_class": self.per_class()}

    @cached_property
    def _ranking(self) -> "_Ranking":
        return _Ranking.of(self._images, self._card.num_classes or 0)

    def _draws(self, rows: Rows) -> Iterator[Rows]:
        return islice(super()._draws(rows), _RESAMPLES)


class AveragePrecision50(AveragePrecision):
    name = "ap50"
    overlaps = np.array([0.5])


def _match(found: Found, labels: Rows, overlaps: Rows) -> _Matches:
    boxes, scores, classes = (each.numpy() for each in found)
    labels = labels[labels[:, 4] >= 0]
    hits = np.zeros((len(boxes), len(overlaps)), bool)
    counted = np.ones_like(hits)
    # `evaluate` prints, and wants a whole dataset. These are its steps for one image and class.
    coco = COCOeval(iouType="bbox")
    coco.params.iouThrs = overlaps
    for kind in np.intersect1d(classes, labels[:, 4]).tolist():
        (own,) = (classes == kind).nonzero()
        coco._gts[0, kind] = [
            _annotation(place, row[:4], iscrowd=int(row[5] == CROWD), ignore=int(row[5] > 0))
            for place, row in enumerate(labels[labels[:, 4] == kind])
        ]
        coco._dts[0, kind] = [_annotation(i, boxes[i], score=scores[i]) for i in own.tolist()]
        coco.ious[0, kind] = coco.computeIoU(0, kind)
        for label in coco._gts[0, kind]:  # VOC forgives any number of boxes on a difficult object
            label["iscrowd"] = label["ignore"]
        result = coco.evaluateImg(0, kind, _ANY_AREA, MOST_BOXES)
        places = np.array(result["dtIds"]) - 1
        counted[places] = ~result["dtIgnore"].T
        hits[places] = (result["dtMatches"].T > 0) & counted[places]
    return _Matches(classes, scores, hits, counted, labels[labels[:, 5] == 0, 4].astype(np.int64))


def _annotation(place: int, corners: Rows, **fields: Any) -> dict[str, Any]:
    left, top, right, bottom = corners.tolist()
    width, height = right - left, bottom - top
    return {"id": place + 1, "bbox": [left, top, width, height], "area": width * height, **fields}


@dataclass(frozen=True)
class _Ranking:
    """All detections, by class and then by falling score."""

    classes: Rows
    images: Rows
    hits: Rows
    counted: Rows
    labelled: Rows
    label_images: Rows
    shape: tuple[int, int]
    """How many images and classes there are."""

    @classmethod
    def of(cls, images: list[_Matches], class_count: int) -> "_Ranking":
        classes, scores, hits, counted, labelled = map(np.concatenate, zip(*images, strict=True))
        numbers = np.arange(len(images))
        order = np.lexsort((-scores, classes))
        return cls(
            classes[order],
            numbers.repeat([len(each.scores) for each in images])[order],
            hits[order],
            counted[order],
            labelled,
            numbers.repeat([len(each.labelled) for each in images]),
            (len(images), class_count),
        )

    def average_precision(self, drawn: Rows) -> tuple[Rows, Rows]:
        """(C, T), and each class's labels. An image counts as often as its number is `drawn`."""
        weights = np.bincount(drawn, minlength=self.shape[0])
        support = np.bincount(self.labelled, weights[self.label_images], self.shape[1])
        weight = weights[self.images, None]
        # Precision peaks only at hits, so the curve is needed nowhere else.
        place, overlap = (self.hits & (weight > 0)).nonzero()
        kind = self.classes[place]
        first = self.classes.searchsorted(kind)

        def so_far(flags: Rows) -> Rows:
            totals = np.pad((flags * weight).cumsum(0), ((1, 0), (0, 0)))
            return totals[place + 1, overlap] - totals[first, overlap]

        hits = so_far(self.hits)
        reached = _RECALLS.searchsorted(hits / support[kind], "right") - 1
        best = np.zeros((self.shape[1], self.hits.shape[1], len(_RECALLS)))
        np.maximum.at(best, (kind, overlap, reached), hits / so_far(self.counted))
        return np.maximum.accumulate(best[..., ::-1], axis=2).mean(2), support
