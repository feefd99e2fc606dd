"""Scores of a classifier or a segmenter, all drawn from one confusion matrix."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from secateur.data.feed import IGNORE
from secateur.evaluation.inference import resized
from secateur.spec.evaluation import ClassScore

Counts = NDArray[np.int64]

_Z95 = 1.959964
_RESAMPLES = 1000


class ConfusionMatrix:
    """Counts what a model got right and wrong. Ignored pixels are in no count."""

    def __init__(self) -> None:
        self.classes = 0
        self._pairs: Counter[tuple[int, int]] = Counter()  # (label, prediction)
        self._margins_by_image: list[Counts] = []  # a segmenter's, for the bootstrap
        self._loss = 0.0
        self._top5 = 0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        """Count (N, C) logits against (N,) labels, or (N, C, h, w) against (N, H, W)."""
        logits = resized(logits, labels.shape[1:])
        self.classes = logits.shape[1]
        losses = functional.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
        self._loss += losses.double().sum().item()
        predictions = logits.argmax(1)
        if labels.ndim == 1:
            best = logits.topk(min(5, self.classes)).indices
            self._top5 += int((best == labels[:, None]).sum())
            self._pairs.update(self._count(labels, predictions))
            return
        for mask, prediction in zip(labels, predictions, strict=True):
            pairs = self._count(mask, prediction)
            self._pairs.update(pairs)
            self._margins_by_image.append(self._margins(pairs))

    def _count(self, labels: Tensor, predictions: Tensor) -> Counter[tuple[int, int]]:
        # Sparse, since the dense matrix of a 21,000-class model takes gigabytes.
        codes = (labels * self.classes + predictions)[labels != IGNORE].cpu().numpy()
        found, counts = np.unique(codes, return_counts=True)
        return Counter(
            {divmod(int(c), self.classes): int(n) for c, n in zip(found, counts, strict=True)}
        )

    def _margins(self, pairs: Counter[tuple[int, int]]) -> Counts:
        """(3, C): for each class its hits, its labels and its predictions."""
        margins = np.zeros((3, self.classes), np.int64)
        for (label, prediction), count in pairs.items():
            margins[0, label] += count * (label == prediction)
            margins[1, label] += count
            margins[2, prediction] += count
        return margins

    @property
    def counted(self) -> int:
        """Labelled images or pixels. No score is defined without one."""
        return self._pairs.total()

    @property
    def segments(self) -> bool:
        return bool(self._margins_by_image)

    @property
    def loss(self) -> float:
        return self._loss / self.counted

    @property
    def accuracy(self) -> float:
        return int(self._margins(self._pairs)[0].sum()) / self.counted

    @property
    def top5(self) -> float:
        return self._top5 / self.counted

    @property
    def score(self) -> float:
        """The headline: a segmenter's mIoU, a classifier's top-1 accuracy."""
        return _mean_iou(self._margins(self._pairs)) if self.segments else self.accuracy

    def recalls(self) -> NDArray[np.float64]:
        """The recall of each class that occurs."""
        hits, labelled, _ = self._margins(self._pairs)
        return hits[labelled > 0] / labelled[labelled > 0]

    def interval(self) -> tuple[float, float]:
        """The 95% interval of `score`: Wilson's for accuracy, a bootstrap for mIoU."""
        if not self.segments:
            share, spread = self.accuracy, _Z95**2 / self.counted
            centre = share + spread / 2
            half = math.sqrt(spread * (share * (1 - share) + spread / 4))
            low, high = (centre - half) / (1 + spread), (centre + half) / (1 + spread)
            return (0.0 if share == 0 else low), (1.0 if share == 1 else high)
        # The pixels of one image are far from independent, so whole images are drawn.
        images = np.stack([margins for margins in self._margins_by_image if margins.any()])
        draws = np.random.default_rng(0).integers(len(images), size=(_RESAMPLES, len(images)))
        low, high = np.quantile([_mean_iou(images[d].sum(0)) for d in draws], [0.025, 0.975])
        return float(low), float(high)

    def occurring(self) -> list[int]:
        """The classes seen as a label or as a prediction."""
        return sorted({index for pair in self._pairs for index in pair})

    def per_class(self, names: dict[int, str]) -> tuple[ClassScore, ...]:
        margins = self._margins(self._pairs)
        return tuple(_class_score(i, name, *margins[:, i].tolist()) for i, name in names.items())

    def confusion(self, classes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self._pairs[row, column] for column in classes) for row in classes)


def _mean_iou(margins: Counts) -> float:
    hits, labelled, predicted = margins[:, margins[1] > 0]
    return float(np.mean(hits / (labelled + predicted - hits)))


def _class_score(index: int, name: str, hits: int, labelled: int, predicted: int) -> ClassScore:
    return ClassScore(
        index=index,
        name=name,
        support=labelled,
        precision=hits / predicted if predicted else None,
        recall=hits / labelled if labelled else None,
        f1=2 * hits / (labelled + predicted) if labelled else None,
        iou=hits / (labelled + predicted - hits) if labelled else None,
    )
