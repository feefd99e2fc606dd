"""A feature vector for each sample, of which only the direction matters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.retrieval import RetrievalRows
from secateur.data.split import Split
from secateur.model.graph import leaves, main_output
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.datasets import DatasetSummary
from secateur.spec.text import Similarity
from secateur.spec.training import Training
from secateur.tasks.base import Side, Task
from secateur.tasks.heads import returns_features
from secateur.tasks.metric import Mean, Metric, Rows
from secateur.tasks.retrieval import (
    AgainstOldIndex,
    by_similarity,
    changed_rankings,
    ranking_metrics,
)
from secateur.tasks.similarity import PairSpearman

_POOLED = "pooler_output"  # where Hugging Face's backbones keep it
_CHUNK = 1024
_NEIGHBOURS = 10
_SIMILARITY_WEIGHT = 4.0  # in a batch of eight, an error toward another sample then counts thrice
_LEAST_SPREAD = 0.02  # a batch of duplicates has none to divide by
_POOL = 4096  # samples that neighbours are sought among, which keeps the time linear


@dataclass(frozen=True)
class Embedding(Task):
    similarity_weight: float = 0.0
    """Of the term for a batch's similarities, which only training has batches large enough for."""

    @classmethod
    def fits(cls, model: Model) -> bool:
        return len(model.output_shape) > 1 and model.output_shape[0] == SHAPE_BATCH

    @classmethod
    def plausible(cls, model: Model) -> bool:
        output = model.graph.output
        backbone = isinstance(output, Mapping) and _POOLED in output and "logits" not in output
        return returns_features(model) or (backbone and model.card.takes_images)

    @classmethod
    def suits(cls, model: Model, data: DatasetSummary) -> bool:
        return cls.plausible(model)

    def main(self, output: Any) -> Tensor:
        """The first output that is one vector a sample, or else the main one."""
        floats = (x for x in leaves(output) if x is not None and x.is_floating_point())
        pooled = (x for x in floats if sum(n > 1 for n in x.shape[1:]) < 2)
        return next(pooled, main_output(output))

    def scores(self, output: Any) -> Tensor:
        """(N, D), of unit length."""
        return functional.normalize(self.main(output).flatten(1), dim=1)

    def vectors(self, output: Any) -> Tensor:
        """(N, D), as an index holds them."""
        return self.scores(output) if self._similarity == "cosine" else self.main(output).flatten(1)

    def metric(self) -> Metric:
        return Neighbours(self.scores)

    def other_metrics(self) -> list[Metric]:
        return [Cosine(self.scores), OldNeighbours(self.scores), NearestNeighbour(self.scores)]

    def metrics_for(self, split: Split) -> list[Metric]:
        if split.samples.paired:
            return [PairSpearman(self.scores), Cosine(self.scores)]
        if isinstance(samples := split.samples, RetrievalRows) and split.labelled:
            rank = by_similarity(self._similarity)
            old = AgainstOldIndex("ndcg_old_index", samples, self.vectors, rank)
            return [*ranking_metrics(samples, self.vectors, rank), old, Cosine(self.scores)]
        return super().metrics_for(split)

    def for_training(self, step: Training, split: Split | None) -> Self:
        return replace(self, similarity_weight=_SIMILARITY_WEIGHT)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.vectors(output)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """One less the cosine. A tenth of the plain error keeps the length and any other output."""
        ours, theirs = self.scores(output), self.scores(reference)
        apart = 1 - (ours * theirs).sum(1) + 0.1 * super().divergence(output, reference, batch)
        if self.similarity_weight:
            apart = apart + self.similarity_weight * _similarity_error(ours, theirs)
        return apart

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        return 1 - (self.scores(output) * self.scores(reference)).sum(1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        return noise if is_main else 0.2**0.5 * super().shape_noise(noise, output, batch, is_main)

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        return changed_rankings(before, after) or super().previews(before, after, split)

    @property
    def _similarity(self) -> Similarity:
        return self.card.text.similarity if self.card.text else "cosine"


def _similarity_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """How far each sample's similarities to the others have moved (Tung and Mori, 2019).

    They are taken about the batch's mean, since what all vectors share changes no ranking.
    """
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    spread = theirs.square().sum(1).mean().clamp(min=_LEAST_SPREAD)
    return (ours @ ours.T - theirs @ theirs.T).square().mean(1) / spread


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
        theirs = functional.normalize(batch.labels, dim=1)
        self._total = self._total + theirs.sum(0)
        return (self._embed(output) * theirs).sum(1).clamp(max=1)

    def trivial_score(self) -> float:
        """Of the mean direction, which is close to every sample in a narrow cone."""
        return float(torch.as_tensor(self._total).norm()) / self.counted


class Neighbours(_OfEmbeddings):
    """The share of each sample's ten nearest, by the reference's cosines, that stay among its ten.

    A raw cosine hides what retrieval loses: in a narrow cone, one constant vector scores 0.9.
    """

    name = "neighbours"
    needs_labels = False

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 2, D): the embedding and the reference's."""
        assert batch.labels is not None
        return torch.stack([self._embed(output), functional.normalize(batch.labels, dim=1)], 1)

    @cached_property
    def rows(self) -> Rows:
        pairs = torch.from_numpy(super().rows)
        pools, shares = -(-len(pairs) // _POOL), torch.empty(len(pairs))
        for pool in range(pools):
            ours, theirs = pairs[pool::pools].unbind(1)
            shares[pool::pools] = _kept_neighbours(
                self.distances(ours, theirs), _distances(theirs, theirs)
            )
        return shares.numpy()

    def distances(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return _distances(ours, ours)

    def trivial_score(self) -> float:
        return float(self.counted < 3)


class OldNeighbours(Neighbours):
    """The same for a sample's new vector among the others' old ones, in an index not rebuilt."""

    name = "neighbours_old_index"

    def distances(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return _distances(ours, theirs)


def _kept_neighbours(now: Tensor, was: Tensor) -> Tensor:
    """Of few samples, fewer count as near. Duplicates tie, and may stand for each other."""
    count = max(1, min(_NEIGHBOURS, len(now) // 4))
    reach = was.topk(count, largest=False).values[:, -1:]
    return (was.gather(1, now.topk(count, largest=False).indices) <= reach).float().mean(1)


def _distances(queries: Tensor, index: Tensor) -> Tensor:
    """Between unit vectors they rank as cosines do. Centring keeps a narrow cone's digits."""
    centre = index.mean(0)
    return torch.cdist(queries - centre, index - centre).fill_diagonal_(torch.inf)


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
