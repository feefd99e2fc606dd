"""Texts. Their task's `encoder` makes tokens of them, and splicing makes new ones."""

import numpy as np

from secateur.data.dataset import Dataset
from secateur.data.modalities.base import Modality, spread
from secateur.data.samples import Ints
from secateur.data.splicing import Splicer
from secateur.data.texts import Texts
from secateur.spec.previews import Previews, SampleText

_MANY_CUT = 0.25  # of the texts


class TextModality(Modality):
    name = "text"

    @classmethod
    def preview(cls, dataset: Dataset) -> Previews:
        samples = max(dataset.splits.values(), key=lambda each: each.labelled)
        assert isinstance(samples, Texts)
        texts = (
            SampleText(text=samples.describe(n), label=samples.label(n, dataset.summary.classes))
            for n in spread(np.arange(len(samples)))
        )
        return Previews(texts=tuple(texts))

    def splicer(self) -> Splicer:
        assert self.card.tokenizer
        return Splicer.of(self.card.tokenizer)

    def likely_fault(self, lengths: Ints | None) -> str:
        assert self.card.text
        if self.card.task_info.windowed:
            return "the words (give them in the language and the letter case of its training)"
        limit = self.card.text.max_length
        cut = 0 if lengths is None else (lengths >= limit).mean()
        if cut < _MANY_CUT:
            return "the column that is read (set the dataset's `text_columns`)"
        return (
            f"the texts' length ({cut:.0%} were cut to the model's {limit} tokens; shorten them "
            "to the part that decides)"
        )
