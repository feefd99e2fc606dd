"""The confusion matrix, from which the scores of classifiers and segmenters are drawn."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.dataset import IGNORE
from secateur.spec.evaluation import ClassScore
from secateur.spec.models import Card
from secateur.tasks.metric import Metric

Counts = NDArray[np.int64]
Pairs = Counter[tuple[int, int]]
"""How often each (label, prediction) occurs."""

_MOST_IDLE_CLASSES = 256
_MOST_CONFUSED_CLASSES = 1024


class ConfusionMatrix(Metric):
    """Counts what a model got right and wrong. Ignored pixels are in no count."""

    def __init__(self, logits: Callable[[Any, Batch], Tensor]) -> None:
        super().__init__()
        self.logits = logits
        self.classes = 0
        self._pairs: Pairs = Counter()
        self._loss = 0.0

    def count(self, logits: Tensor, labels: Tensor) -> Pairs:
        """Add (N, C, ...) logits against (N, ...) labels, and give their own counts."""
        self.classes = logits.shape[1]
        losses = functional.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
        self._loss += losses.double().sum().item()
        # Sparse, since the dense matrix of a 21,000-class model takes gigabytes.
        codes = (labels * self.classes + logits.argmax(1))[labels != IGNORE].cpu().numpy()
        found = zip(*np.unique(codes, return_counts=True), strict=True)
        pairs = Counter({divmod(int(code), self.classes): int(n) for code, n in found})
        self._pairs.update(pairs)
        return pairs

    def margins(self, pairs: Pairs | None = None) -> Counts:
        """(3, C): for each class its hits, its labels and its predictions. By default of all."""
        margins = np.zeros((3, self.classes), np.int64)
        for (label, prediction), count in (self._pairs if pairs is None else pairs).items():
            margins[0, label] += count * (label == prediction)
            margins[1, label] += count
            margins[2, prediction] += count
        return margins

    @property
    def counted(self) -> int:
        """Labelled images or pixels."""
        return self._pairs.total()

    @property
    def loss(self) -> float:
        return self._loss / self.counted

    @property
    def accuracy(self) -> float:
        return int(self.margins()[0].sum()) / self.counted

    def against_chance(self) -> tuple[float, float] | None:
        """By mean recall, since always naming the commonest class can give a high accuracy."""
        hits, labelled, _ = self.margins()
        recalls = hits[labelled > 0] / labelled[labelled > 0]
        return (float(recalls.mean()), 1 / len(recalls)) if len(recalls) > 1 else None

    def breakdown(self, card: Card) -> dict[str, Any]:
        listed = range(self.classes) if self.classes <= _MOST_IDLE_CLASSES else self.occurring()
        small = 0 < len(listed) <= _MOST_CONFUSED_CLASSES
        matrix = ([self._pairs[row, column] for column in listed] for row in listed)
        return {
            "per_class": self.per_class(card, listed),
            "confusion": [*matrix] if small else None,
        }

    def occurring(self) -> list[int]:
        """The classes seen as a label or as a prediction."""
        return sorted({index for pair in self._pairs for index in pair})

    def per_class(self, card: Card, classes: Iterable[int]) -> tuple[ClassScore, ...]:
        margins = self.margins()
        return tuple(class_score(i, class_name(card, i), *margins[:, i].tolist()) for i in classes)


def class_name(card: Card, output: int) -> str:
    if output < card.class_offset:
        return "background"
    return card.classes[output - card.class_offset] if card.classes else str(output)


def class_score(index: int, name: str, hits: int, labelled: int, predicted: int) -> ClassScore:
    return ClassScore(
        index=index,
        name=name,
        support=labelled,
        precision=hits / predicted if predicted else None,
        recall=hits / labelled if labelled else None,
        f1=2 * hits / (labelled + predicted) if labelled else None,
        iou=hits / (labelled + predicted - hits) if labelled else None,
    )
