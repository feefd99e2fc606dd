"""BM25, the lexical search that finds a reranker's candidates and a query's hardest passages."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csc_array

from secateur.data.samples import Array, Ints

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
"""A word, or one character of a script that puts no spaces between its words."""

_K1, _B = 1.2, 0.75  # Lucene's


class BM25:
    def __init__(self, passages: Sequence[str]) -> None:
        self._terms: dict[str, int] = {}
        terms = [
            np.array([self._terms.setdefault(w, len(self._terms)) for w in _words(each)], np.int32)
            for each in passages
        ]
        lengths = np.array([len(each) for each in terms])
        places = np.arange(len(passages)).repeat(lengths), np.concatenate(terms)
        # (passages, terms). Repeats add up to each term's count.
        self._weights = weights = csc_array(
            (np.ones(lengths.sum(), np.float32), places), (len(passages), len(self._terms))
        )
        holders = np.diff(weights.indptr)
        rarity = np.log1p((len(passages) - holders + 0.5) / (holders + 0.5))
        damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1))
        weights.data *= rarity.repeat(holders) / (weights.data + damping[weights.indices])

    def best(self, query: str, count: int) -> Ints:
        """The places of the best passages, the best first."""
        terms = [self._terms[word] for word in _words(query) if word in self._terms]
        return highest(self._weights[:, terms].sum(1), count)


def highest(scores: Array, count: int) -> Ints:
    """The places of the highest scores, the highest first. Of equal ones the earlier leads."""
    places = np.arange(len(scores))
    if len(scores) > count:
        places = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _words(text: str) -> list[str]:
    return WORD.findall(text.casefold())
