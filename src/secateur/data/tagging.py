"""Sentences with a tag for each word, and the windows of tokens that a model reads of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from tokenizers import Encoding

from secateur.data.bm25 import WORD
from secateur.data.samples import IGNORE, Array, Ints
from secateur.data.texts import Texts, shortened
from secateur.data.windows import Windows, in_windows
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.tags import Entity, Tag, entities, match_tags, parse_tags, spelt

_WORD_OR_SIGN = re.compile(rf"{WORD.pattern}|\S")

Span = tuple[int, int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sentences(Texts):
    """`inputs` joins the `words` in `named` by spaces. `targets` has a class for each word."""

    classes: tuple[str, ...] = ()

    def label(self, index: int, classes: Sequence[str]) -> str | None:
        if self.targets is None:
            return None
        tags = parse_tags(classes)
        found = entities([tags[place] for place in self.targets[index]])
        return in_words(found, self.inputs[index, 0], _words_of(self, index))


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggedWindows(Windows):
    """`targets` has the model's output for each word, at the token that stands for it."""

    per_token = True

    words: list[list[Span]]
    """For each sentence, where its words lie in its text."""
    word_at: Array
    """(N, L): the word that a token stands for, or -1."""
    entities: list[list[Entity]] | None
    """Those of each sentence, where they are known."""

    def class_counts(self, indices: Ints, classes: int) -> Ints:
        assert self.targets is not None
        labels = self.targets[indices]
        return np.bincount(labels[labels != IGNORE], minlength=classes)


def encode(given: Texts, card: Card) -> TaggedWindows:
    if given.inputs.shape[1] != 1:
        raise MismatchError(
            "the model tags the words of one text, and the dataset has pairs; state one column "
            "as `text_columns`"
        )
    encodings, fields = in_windows(given.inputs, card)
    words = [_words_of(given, index) for index in range(len(given))]
    word_at = np.full(fields["named"]["input_ids"].shape, -1, np.int32)
    for first, own, spans in zip(accumulate([0, *map(len, encodings)]), encodings, words):  # noqa: B905
        for word, (window, token) in _first_tokens(own, spans).items():
            word_at[first + window, token] = word
    found, targets = None, None
    if isinstance(given, Sentences) and given.targets is not None:
        tags, matched = match_tags(given.classes, card)
        found = [entities([tags[place] for place in each]) for each in given.targets]
        targets = _targets(found, words, word_at, fields["groups"], parse_tags(matched.names))
    return TaggedWindows(**fields, targets=targets, words=words, word_at=word_at, entities=found)


def in_words(found: Sequence[Entity], text: str, words: Sequence[Span]) -> str:
    named = (f"{text[words[start][0] : words[end - 1][1]]} ({kind})" for start, end, kind in found)
    return shortened(", ".join(named)) or "no entity"


def _words_of(given: Texts, index: int) -> list[Span]:
    """As the data has them. A plain text's are its runs of letters, and its signs."""
    if not isinstance(given, Sentences):
        return [word.span() for word in _WORD_OR_SIGN.finditer(given.inputs[index, 0])]
    words = given.named["words"][index]
    ends = accumulate(len(word) + 1 for word in words)
    return [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]


def _first_tokens(windows: Sequence[Encoding], words: Sequence[Span]) -> dict[int, Span]:
    """For each word, the window that shows most around its first token, and that token's place.

    A token that holds the space before a word is that word's. A word may have no token at all.
    """
    ends, best = [end for _, end in words], dict[int, tuple[int, int, int, int]]()
    for window, encoding in enumerate(windows):
        offsets, length = encoding.offsets, len(encoding)
        tokens = [place for place, part in enumerate(encoding.sequence_ids) if part is not None]
        owners = np.searchsorted(ends, [offsets[token][0] for token in tokens], "right").tolist()
        for token, word, earlier in zip(tokens, owners, [-1, *owners], strict=False):
            if word != earlier and word < len(words):
                rank = offsets[token][0], -min(token, length - 1 - token), window, token
                best[word] = min(best.get(word, rank), rank)
    return {word: rank[2:] for word, rank in best.items()}


def _targets(
    found: list[list[Entity]],
    words: list[list[Span]],
    word_at: Array,
    groups: Ints,
    tags: list[Tag],
) -> Array:
    """(N, L), in the model's own scheme."""
    output = {tag: place for place, tag in enumerate(tags)}
    labels = [
        np.array([*(output.get(tag, IGNORE) for tag in spelt(own, len(spans), output)), IGNORE])
        for own, spans in zip(found, words, strict=True)
    ]
    return np.array([labels[n][row] for n, row in zip(groups, word_at, strict=True)], np.int32)
