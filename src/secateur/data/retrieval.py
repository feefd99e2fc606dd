"""Queries, a corpus and judgements of relevance, and the rows that a model reads of them.

An embedder reads each query and each passage alone. A reranker reads a query with each candidate.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from secateur.data import texts
from secateur.data.bm25 import BM25, WORD
from secateur.data.samples import Array, Ints
from secateur.data.texts import Texts, Tokens, objects, shortened, tokenize
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card

Grades = Mapping[int, float]
"""One query's judgements, by each passage's place in the corpus. Above 0 is relevant."""

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_QUERY_WORDS = 4, 32
_LEARNT_CANDIDATES = 3  # of a query. A repair gains more from other queries than from more of these
_RIVALS = 20  # BM25's best for each query, which a smaller corpus keeps before any other
_QUERY_SHARE = 1 / 3  # of the rows of a subset


@dataclass(frozen=True, eq=False)
class Corpus:
    passages: Array
    """(P,) strings."""

    @cached_property
    def search(self) -> BM25:
        return BM25(self.passages.tolist())

    def made_queries(self, most: int) -> list[str]:
        """A sentence of each passage, as in the inverse cloze task (Lee et al., 2019)."""
        random, (fewest, longest), made = np.random.default_rng(0), _QUERY_WORDS, []
        for passage in random.permutation(self.passages)[:most]:
            sentences = _SENTENCE_END.split(passage)
            whole = [each for each in sentences if len(WORD.findall(each)) >= fewest] or [passage]
            sentence = whole[random.integers(len(whole))]
            ends = [word.end() for word in WORD.finditer(sentence)]
            made.append(sentence[: ends[longest - 1]] if len(ends) > longest else sentence)
        return [*dict.fromkeys(filter(None, made))]


@dataclass(frozen=True, kw_only=True, eq=False)
class Queries(Texts):
    """`inputs` is (Q, 1) queries, and `targets` has the `Grades` of each, if they are judged."""

    corpus: Corpus
    candidates: int | None
    """How many of BM25's best a reranker orders. None where it orders the judged passages."""
    max_passages: int
    scored: bool = True
    """False for those that are learnt from."""

    def grades(self, query: int) -> Grades:
        return {} if self.targets is None else self.targets[query]

    def relevant(self, query: int) -> list[int]:
        """The most relevant first."""
        grades = self.grades(query)
        return sorted((p for p in grades if grades[p] > 0), key=grades.__getitem__, reverse=True)

    def found(self, query: int, count: int) -> list[int]:
        return self.corpus.search.best(self.inputs[query, 0], count).tolist()

    def label(self, index: int, classes: Sequence[str]) -> str | None:
        return next((shortened(self.corpus.passages[p]) for p in self.relevant(index)), None)

    def hardest_first(self, queries: Sequence[int], among: Ints) -> Ints:
        """These passages in the order in which a smaller corpus should keep them.

        The queries take turns to name a relevant passage, and then one that looks relevant.
        """
        wanted = (
            chain(*zip_longest(self.relevant(query), self._rivals(query))) for query in queries
        )
        order = chain(*zip_longest(*wanted), np.random.default_rng(0).permutation(among).tolist())
        allowed = {*among.tolist()}
        return np.array([passage for passage in dict.fromkeys(order) if passage in allowed])

    def _rivals(self, query: int) -> list[int]:
        return [p for p in self.found(query, _RIVALS) if self.grades(query).get(p, 0) <= 0]


@dataclass(frozen=True, kw_only=True, eq=False)
class RetrievalRows(Tokens):
    """Each row is a query, a passage or both. Its target is its grade."""

    source: Queries
    queries: Ints
    """(N,) places in `source`, or -1."""
    passages: Ints
    """(N,) places in its corpus, or -1."""

    def count(self, indices: Ints) -> int:
        return len({*self.queries[indices].tolist()} - {-1}) if self.labelled else len(indices)


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbedderRows(RetrievalRows):
    """The queries, and then the passages."""

    def shared(self) -> Ints:
        return np.flatnonzero((self.passages >= 0) & self.labelled)

    def shuffled(self, indices: Ints, random: np.random.Generator) -> Ints:
        """Queries are far shorter than passages, so every stretch has its share of both."""
        order, place = random.permutation(indices), np.empty(len(indices))
        for kind in (self.queries[order] >= 0, self.queries[order] < 0):
            place[kind] = (np.arange(kind.sum()) + 0.5) / max(kind.sum(), 1)
        return order[place.argsort(kind="stable")]

    def subset(self, indices: Ints, count: int, random: np.random.Generator) -> Ints:
        """Of judged queries, many with a small corpus that is hard for them.

        The passages take nearly all the time, and the queries make the score precise.
        """
        if not self.labelled:
            return super().subset(indices, count, random)
        asked, rest = indices[self.queries[indices] >= 0], np.intersect1d(indices, self.shared())
        asked = self.shuffled(asked, random)[: max(int(_QUERY_SHARE * count), count - len(rest), 1)]
        kept = self.source.hardest_first(self.queries[asked].tolist(), self.passages[rest])
        return np.append(asked, rest[np.isin(self.passages[rest], kept[: count - len(asked)])])

    def as_given(self, index: int) -> tuple[Ints, dict[str, Any]]:
        rows, given = super().as_given(index)
        return rows, given | {"role": "query" if self.queries[index] >= 0 else "document"}


def for_embedder(given: Texts, card: Card) -> Tokens:
    if not isinstance(given, Queries):
        return texts.encode(given, card)
    assert card.text
    prompts = card.text.query_prompt, card.text.document_prompt
    if any(prompts) and not card.text.pools_prompts:
        raise MismatchError(
            "the model leaves its prompts out of its pooling (`include_prompt` is false), which "
            'is not followed; load it with prompts={"query": "", "document": ""} to use none'
        )
    queries, (passages, notes) = _learnt_or_scored(given), _searched(given)
    rows = np.append(given.inputs[queries, 0], given.corpus.passages[passages])[:, None]
    before = objects(prompts).repeat([len(queries), len(passages)])[:, None]
    named, cut = tokenize(before + rows, card)
    return EmbedderRows(
        inputs=rows,
        named=named,
        targets=np.zeros((len(rows), 1), np.float32) if given.scored else None,
        notes=notes + cut,
        source=given,
        queries=np.append(queries, np.full(len(passages), -1)),
        passages=np.append(np.full(len(queries), -1), passages),
    )


def for_reranker(given: Texts, card: Card) -> Tokens:
    if not isinstance(given, Queries):
        return texts.encode(given, card)
    pairs = [*_pairs(given)]
    queries, passages = np.array(pairs).T
    rows = np.stack([given.inputs[queries, 0], given.corpus.passages[passages]], 1)
    grades = np.array([[given.grades(query).get(passage, 0)] for query, passage in pairs])
    named, notes = tokenize(rows, card)
    if given.scored and given.candidates and given.candidates < len(given.corpus.passages):
        notes += (f"each query's candidates are the {given.candidates} best by BM25.",)
    return RetrievalRows(
        inputs=rows,
        named=named,
        targets=grades.astype(np.float32) if given.labelled else None,
        groups=queries,
        notes=notes,
        source=given,
        queries=queries,
        passages=passages,
    )


def _learnt_or_scored(given: Queries) -> Ints:
    """Every query is scored, but no more are learnt from than passages."""
    order = np.random.default_rng(0).permutation(len(given))
    return np.sort(order if given.scored else order[: given.max_passages])


def _searched(given: Queries) -> tuple[Ints, tuple[str, ...]]:
    """The passages that an embedder reads, and a note if they are not all."""
    whole, most = np.arange(len(given.corpus.passages)), given.max_passages
    if len(whole) <= most:
        return whole, ()
    if not given.scored:
        return np.sort(np.random.default_rng(0).permutation(whole)[:most]), ()
    queries = range(len(given))
    relevant = np.array([p for query in queries for p in given.relevant(query)], np.int64)
    order = dict.fromkeys([*relevant.tolist(), *given.hardest_first(queries, whole).tolist()])
    kept = np.sort([*order][: max(most, len({*relevant}))])
    note = (
        f"the queries search {len(kept):,} of the {len(whole):,} passages: the relevant ones, and "
        "the likeliest by BM25. Scores are higher than on them all; raise `max_passages` for those."
    )
    return kept, (note,)


def _pairs(given: Queries) -> Iterator[tuple[int, int]]:
    """Each query with its candidates. One of those is relevant, or no order could be wrong."""
    random = np.random.default_rng(0)
    for query in _learnt_or_scored(given).tolist():
        found = [*given.grades(query)]
        if given.candidates or not found:
            found = given.found(query, given.candidates or _RIVALS)
            if not given.scored:
                found = random.permutation(found)[:_LEARNT_CANDIDATES].tolist()
            if (relevant := given.relevant(query)) and not {*relevant} & {*found}:
                found[-1] = relevant[0]
        yield from ((query, passage) for passage in sorted(found))
