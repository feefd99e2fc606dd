"""Scores of rankings, as trec_eval defines them. Queries are what is resampled."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.bm25 import highest
from secateur.data.retrieval import Grades, RetrievalRows
from secateur.data.samples import Array, Ints
from secateur.data.texts import shortened
from secateur.spec.previews import ChangedAnswer
from secateur.spec.text import Similarity
from secateur.tasks.base import SHOWN_CHANGES, Side
from secateur.tasks.metric import Mean, Metric, Rows

DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


class Ranking(NamedTuple):
    """What a model made of one query."""

    query: int
    best: Ints
    """The first passages, in its order."""
    gains: Array
    """Their grades."""
    ideal: Array
    """The grade of every relevant passage, the highest first."""
    mean_gain: float
    """Of all the passages that it could choose from."""

    @classmethod
    def of(cls, query: int, passages: Ints, scores: Array, grades: Grades) -> "Ranking":
        relevant = {passage: grade for passage, grade in grades.items() if grade > 0}
        best = passages[highest(np.nan_to_num(scores, nan=-np.inf), DEPTH)]
        offered = sum(relevant[passage] for passage in passages[np.isin(passages, [*relevant])])
        return cls(
            query,
            best,
            np.array([relevant.get(passage, 0.0) for passage in best]),
            np.sort([*relevant.values()])[::-1],
            offered / len(passages),
        )


def ndcg(gains: Array, ideal: Array) -> float:
    found, most = (x[:DEPTH] @ _DISCOUNTS[: len(x)] for x in (gains, ideal))
    return float(found / most) if most else 0.0


def reciprocal_rank(gains: Array, ideal: Array) -> float:
    return 1 / (int(np.flatnonzero(gains)[0]) + 1) if gains.any() else 0.0


def recall(gains: Array, ideal: Array) -> float:
    return int(np.count_nonzero(gains)) / max(len(ideal), 1)


_SCORES = {"ndcg": ndcg, "mrr": reciprocal_rank, "recall": recall}

Rank = Callable[[RetrievalRows, Ints, Array], Iterator[Ranking]]
"""From some rows' places, in order, and what the model gave for each, to the queries' rankings."""


def by_score(samples: RetrievalRows, rows: Ints, scores: Array) -> Iterator[Ranking]:
    """A relevant passage that is no candidate still counts as missed."""
    queries, starts = np.unique(samples.queries[rows], return_index=True)
    parts = (np.split(each, starts[1:]) for each in (samples.passages[rows], scores[:, 0]))
    for query, passages, own in zip(queries.tolist(), *parts, strict=True):
        yield Ranking.of(query, passages, own, samples.source.grades(query))


def by_similarity(kind: Similarity) -> Rank:
    """For `cosine`, the vectors have unit length."""

    def rank(samples: RetrievalRows, rows: Ints, vectors: Array) -> Iterator[Ranking]:
        asks = samples.queries[rows] >= 0
        passages, index = samples.passages[rows[~asks]], vectors[~asks].astype(np.float64)
        present = {*passages.tolist()}
        for query, vector in zip(samples.queries[rows[asks]].tolist(), vectors[asks], strict=True):
            if kind in ("cosine", "dot"):
                scores = index @ vector
            else:
                scores = -np.linalg.norm(index - vector, 1 if kind == "manhattan" else 2, axis=1)
            grades = {p: grade for p, grade in samples.source.grades(query).items() if p in present}
            if present:
                yield Ranking.of(query, passages, scores, grades)

    return rank


class RankingMetric(Mean):
    def __init__(
        self, name: str, samples: RetrievalRows, read: Callable[[Any], Tensor], rank: Rank
    ) -> None:
        super().__init__()
        self.name, self.samples, self._read, self._rank = name, samples, read, rank
        self._score, self._places = _SCORES.get(name, ndcg), list[Ints]()

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 1) scores or (N, D) vectors. Batches go by length, so they part a query's rows."""
        self._places.append(batch.places)
        return self._read(output)

    @cached_property
    def rankings(self) -> list[Ranking]:
        order = (places := np.concatenate(self._places)).argsort()
        return [*self._rank(self.samples, places[order], super().rows[order])]

    @cached_property
    def rows(self) -> Rows:
        return np.array([self._score(each.gains, each.ideal) for each in self.rankings])

    def chance(self) -> float:
        """The nDCG that a random order is expected to have."""
        random = (ndcg(np.full(len(r.best), r.mean_gain), r.ideal) for r in self.rankings)
        return float(np.mean([*random]))

    @property
    def at_chance(self) -> bool:
        """By nDCG, whichever this is: the others are noisier views of the same order."""
        return bool(np.mean([ndcg(r.gains, r.ideal) for r in self.rankings]) <= self.chance())


class AgainstOldIndex(RankingMetric):
    """The nDCG of the model's queries among the reference's vectors of the passages."""

    needs_labels = False
    is_agreement = False

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        ours = super().statistics(output, batch)
        asks = torch.from_numpy(self.samples.queries[batch.places] >= 0).to(ours.device)
        return ours.where(asks[:, None], batch.labels)


def ranking_metrics(
    samples: RetrievalRows, read: Callable[[Any], Tensor], rank: Rank
) -> list[Metric]:
    return [RankingMetric(name, samples, read, rank) for name in _SCORES]


def changed_rankings(before: Side, after: Side) -> dict[str, Any] | None:
    """Previews of the queries that lost most. None where no query is judged."""
    was, now = (side.evaluation.metrics.get("ndcg") for side in (before, after))
    if not (isinstance(was, RankingMetric) and isinstance(now, RankingMetric)):
        return None
    source, lost = was.samples.source, was.rows - now.rows

    def shown(metric: RankingMetric, place: int) -> str:
        first = source.corpus.passages[metric.rankings[place].best[0]]
        return f"{metric.rows[place]:.0%}: {shortened(first, 120)}"

    changes = [
        ChangedAnswer(
            text=source.describe(was.rankings[place].query),
            label=None,
            before=shown(was, place),
            after=shown(now, place),
        )
        for place in highest(lost, SHOWN_CHANGES)
        if lost[place] > 0
    ]
    lead = (
        f"Of {len(lost):,} queries, {(lost > 0).sum():,} lost nDCG and {(lost < 0).sum():,} "
        "gained. These lost most. Each has its nDCG, and the passage that came first."
    )
    return {"changes": tuple(changes), "about_changes": lead}
