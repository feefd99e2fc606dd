"""New texts from old ones: a run of each one's tokens is replaced by its neighbour's.

A model knows its training texts by heart, and so does a cut copy of it. They differ on texts like
these, which only a teacher can label.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from tokenizers import Tokenizer

from secateur.data.batch import Batch


@dataclass(frozen=True)
class Splicer:
    special: tuple[int, ...]
    """The tokens that frame a text or pad it. They stay, so all other inputs still hold."""

    @classmethod
    def of(cls, tokenizer: str) -> Self:
        added = Tokenizer.from_str(tokenizer).get_added_tokens_decoder()
        return cls(tuple(number for number, token in added.items() if token.special))

    def __call__(self, batch: Batch, random: np.random.Generator) -> Batch:
        """The batch has no labels afterwards."""
        ids = batch.main_input  # (N, L)
        special = torch.tensor(self.special, dtype=ids.dtype).to(ids.device, non_blocking=True)
        words = ~torch.isin(ids, special)
        words = words if batch.mask is None else words & batch.mask
        # Each word's place in its text, and the run that is replaced, all as shares: (N, L), (N, 1)
        places = (words.cumsum(1) - 0.5) / words.sum(1, keepdim=True)
        draws = torch.from_numpy(random.random((2, len(ids), 1), np.float32))
        length, offset = draws.to(ids.device, non_blocking=True)
        start = offset * (1 - length)
        taken = words & words.roll(1, 0) & (start <= places) & (places < start + length)
        inputs = list(batch.inputs)
        inputs[batch.main] = ids.roll(1, 0).where(taken, ids)
        return replace(batch, inputs=tuple(inputs), labels=None)
