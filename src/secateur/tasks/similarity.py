"""Scoring an embedder on pairs of texts, as the STS benchmark does (Cer et al., 2017)."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.tasks.metric import Rows
from secateur.tasks.regression import Spearman


class PairSpearman(Spearman):
    """The rank correlation of each pair's cosine with its score. Pairs are what is resampled."""

    def __init__(self, embed: Callable[[Any], Tensor]) -> None:
        def labelled(output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
            assert batch.labels is not None
            return batch.labels, embed(output)

        super().__init__(labelled)

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 2 + D): the pair's score, the pair's number, and one text's unit embedding."""
        return torch.cat(self._pairs(output, batch), 1)

    @cached_property
    def rows(self) -> Rows:
        """(pairs, 2, 1): cosines and scores. Batches go by length, so they part most pairs."""
        texts = super().rows
        texts = texts[texts[:, 1].argsort(kind="stable")]
        (first,) = np.nonzero(texts[1:, 1] == texts[:-1, 1])
        cosines = (texts[first, 2:] * texts[first + 1, 2:]).sum(1)
        return np.stack([cosines, texts[first, 0]], 1)[..., None]
