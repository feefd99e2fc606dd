"""Texts that are read whole, in overlapping windows, where a model must answer for every word."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding
from torch import Tensor

from secateur.data.samples import Array, Ints
from secateur.data.texts import CHUNK, Tokens, padded, tokenizer_of
from secateur.spec.models import Card
from secateur.spec.text import window_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Windows(Tokens):
    """Each row is a window. `inputs` has its whole text, and `groups` that text's place."""

    groups: Ints

    def read_targets(self, indices: Ints, card: Card, outputs: Tensor | None) -> Tensor:
        assert self.targets is not None
        return torch.from_numpy(self.targets[indices]).long()

    def rows_of(self, text: int) -> Ints:
        return np.arange(*self.groups.searchsorted([text, text + 1]))

    def as_given(self, index: int) -> tuple[Ints, dict[str, Any]]:
        return self.rows_of(self.groups[index]), super().as_given(index)[1]


def in_windows(texts: Array, card: Card) -> tuple[list[list[Encoding]], dict[str, Any]]:
    """Each text's windows, and the fields of `Windows`. All of a pair's have its first text."""
    assert card.text
    tokenizer, pad_id, _ = tokenizer_of(card)
    pairs = texts.shape[1] == 2
    length, overlap = window_of(card.text, pairs=pairs)
    tokenizer.enable_truncation(
        length, stride=overlap, strategy="only_second" if pairs else "longest_first"
    )
    given = [tuple(row) if pairs else row[0] for row in texts.tolist()]
    windows = [
        [first, *first.overflowing]
        for start in range(0, len(given), CHUNK)
        for first in tokenizer.encode_batch(given[start : start + CHUNK])
    ]
    groups = np.arange(len(texts)).repeat([len(each) for each in windows])
    rows = [np.array([one.ids, one.type_ids], np.int32) for each in windows for one in each]
    return windows, {"inputs": texts[groups], "groups": groups, "named": padded(rows, pad_id)}
