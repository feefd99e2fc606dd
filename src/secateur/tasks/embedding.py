"""A feature vector for each sample, of which only the direction matters."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.model.graph import leaves, main_output
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.datasets import DatasetSummary
from secateur.tasks.base import Task
from secateur.tasks.heads import returns_features
from secateur.tasks.metric import Mean, Metric, Rows
from secateur.tasks.similarity import PairSpearman

_POOLED = "pooler_output"  # where Hugging Face's backbones keep it
_CHUNK = 1024


class Embedding(Task):
    @classmethod
    def fits(cls, model: Model) -> bool:
        return len(model.output_shape) > 1 and model.output_shape[0] == SHAPE_BATCH

    @classmethod
    def plausible(cls, model: Model) -> bool:
        output = model.graph.output
        backbone = isinstance(output, Mapping) and _POOLED in output and "logits" not in output
        return returns_features(model) or (backbone and len(model.card.input_size) == 3)

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        return cls.plausible(model)

    def main(self, output: Any) -> Tensor:
        """The first output that is one vector a sample, or else the main one."""
        pooled = (
            x for x in leaves(output) if x is not None and sum(n > 1 for n in x.shape[1:]) < 2
        )
        return next(pooled, main_output(output))

    def scores(self, output: Any) -> Tensor:
        """(N, D), of unit length."""
        return functional.normalize(self.main(output).flatten(1), dim=1)

    def metric(self) -> Metric:
        return Cosine(self.scores)

    def other_metrics(self) -> list[Metric]:
        return [NearestNeighbour(self.scores)]

    def metrics_for(self, split: Split) -> list[Metric]:
        return [PairSpearman(self.scores)] if split.samples.paired else super().metrics_for(split)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.scores(output)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """One less the cosine. A tenth of the plain error keeps the length and any other output."""
        cosine = (self.scores(output) * self.scores(reference)).sum(1)
        return 1 - cosine + 0.1 * super().divergence(output, reference, batch)

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        return 1 - (self.scores(output) * self.scores(reference)).sum(1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        return noise if is_main else 0.2**0.5 * super().shape_noise(noise, output, batch, is_main)


class _OfEmbeddings(Mean):
    def __init__(self, embed: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self._embed = embed


class Cosine(_OfEmbeddings):
    name = "cosine"
    needs_labels = False
    _total: Tensor | float = 0.0

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        self._total = self._total + batch.labels.sum(0)
        return (self._embed(output) * batch.labels).sum(1).clamp(max=1)

    def trivial_score(self) -> float:
        """Of the mean direction, which is close to every sample in a narrow cone."""
        return float(torch.as_tensor(self._total).norm()) / self.counted


class NearestNeighbour(_OfEmbeddings):
    """The share of samples whose nearest other sample of the split, by cosine, has their class."""

    name = "knn"

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 1 + D): the label and the embedding."""
        assert batch.labels is not None
        return torch.cat([batch.labels.reshape(-1, 1).float(), self._embed(output)], 1)

    @cached_property
    def rows(self) -> Rows:
        """Whether each is right. Resampling the embeddings would make duplicates neighbours."""
        labels, embeddings = torch.from_numpy(super().rows).tensor_split([1], dim=1)
        nearest = []
        for start in range(0, len(labels), _CHUNK):
            cosines = embeddings[start : start + _CHUNK] @ embeddings.T
            cosines.diagonal(start).fill_(-torch.inf)
            nearest.append(cosines.argmax(1))
        return (labels[torch.cat(nearest)] == labels)[:, 0].numpy()
