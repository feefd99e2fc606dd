"""Texts, and the tokens that one model's tokenizer makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from secateur.data.image_shape import Floats, ImageShape
from secateur.data.samples import Array, Ints, Samples
from secateur.spec.errors import InvalidModelError, MismatchError
from secateur.spec.models import Card
from secateur.spec.text import ENCODING_FIELDS, TextCard

_CHUNK = 512
_MARGIN = 16  # tokens; cutting a text may change how its last word is split
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True, eq=False)
class Texts(Samples):
    """`inputs` is (N, 1) strings, or (N, 2) for pairs."""

    shape: tuple[int, ...] | None = ()
    grades: Array | None = None
    """The number that each class stands for, where all do, as 0 and 1 for duplicates."""
    _tokens: dict[tuple[str, TextCard], "Tokens"] = field(default_factory=dict, init=False)

    def encoded(self, card: Card) -> Samples:
        if card.text is None or card.tokenizer is None:
            raise MismatchError(
                "the dataset holds texts, and the model has no tokenizer; give a text model as "
                "hf:ORG/NAME, as the folder that save_pretrained writes, or as its "
                "model.safetensors; or give token ids as arrays"
            )
        if (key := (card.tokenizer, card.text)) not in self._tokens:
            self._tokens[key] = self._encode(*key)
        return self._tokens[key]

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        raise MismatchError("the dataset holds texts, and this step needs images")

    def mask(self, index: int) -> tuple[str, Array]:
        raise AssertionError("texts have no masks")

    def describe(self, index: int) -> str:
        return " | ".join(map(_shortened, self.inputs[index]))

    def _encode(self, tokenizer: str, text: TextCard) -> "Tokens":
        apart = self.inputs.shape[1] == 2 and not text.joins_pairs
        texts = self.inputs.reshape(-1, 1) if apart else self.inputs
        prompted = texts + np.array([text.prompt, ""][: texts.shape[1]], object)
        arrays, cut = _tokenize(prompted, tokenizer, text.max_length)
        labels, targets = (None, self._pair_targets()) if apart else (self.labels, self.targets)
        note = f"{cut:,} of {len(texts):,} texts were cut to the model's {text.max_length} tokens."
        return Tokens(
            inputs=texts,
            named=arrays,
            labels=labels,
            targets=targets,
            paired=apart,
            notes=(note,) * bool(cut),
        )

    def _pair_targets(self) -> Array | None:
        """(2N, 2): for each text, its pair's score and its pair's number."""
        if self.labels is not None and self.grades is not None:
            scores = self.grades[self.labels]
        elif self.targets is not None and self.targets.shape[1] == 1:
            scores = self.targets[:, 0]
        else:
            return None
        return np.stack([scores, np.arange(len(self))], 1).astype(np.float32).repeat(2, axis=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens(Texts):
    """Texts with their encoding in `named`, padded to the longest."""

    def encoded(self, card: Card) -> Samples:
        return self

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return torch.empty(len(indices), 0), None  # every input is among the named arrays

    def read_targets(self, indices: Ints, card: Card, outputs: Tensor | None) -> Tensor:
        return super().read_targets(indices, card, None if self.paired else outputs)

    def shuffled(self, indices: Ints, random: np.random.Generator) -> Ints:
        if not self.paired:
            return super().shuffled(indices, random)
        return indices[random.permutation(len(self) // 2)[indices // 2].argsort(kind="stable")]


def _tokenize(texts: Array, source: str, longest: int) -> tuple[Mapping[str, Array], int]:
    """Each input that a text model may take, and the count of texts that were cut."""
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library has no errors of its own
        raise InvalidModelError(f"the model's tokenizer is damaged ({error!s:.200})") from None
    pad_id = (tokenizer.padding or {}).get("pad_id", 0)
    tokenizer.no_padding()
    direction = (tokenizer.truncation or {}).get("direction", "right")
    rows, cut = [], 0
    for start in range(0, len(texts), _CHUNK):
        tokenizer.no_truncation()
        given = [
            _trimmed(row, tokenizer, longest, direction) if len(row) == 2 else row[0]
            for row in texts[start : start + _CHUNK].tolist()
        ]
        tokenizer.enable_truncation(longest, direction=direction)
        for each in tokenizer.encode_batch(given):
            rows.append(np.array([each.ids, each.type_ids], np.int32))
            cut += bool(each.overflowing)

    lengths = np.array([row.shape[1] for row in rows])
    real = np.arange(max(lengths.max(), 2)) < lengths[:, None]
    ids, segments = np.full(real.shape, pad_id, np.int32), np.zeros(real.shape, np.int8)
    ids[real], segments[real] = np.concatenate(rows, axis=1)
    fields = {"ids": ids, "attention_mask": real, "type_ids": segments}
    return {name: fields[key] for name, key in ENCODING_FIELDS.items()}, cut


def _trimmed(
    pair: list[str], tokenizer: Tokenizer, longest: int, direction: str
) -> tuple[str, ...]:
    """A pair cut to little over what the model reads, with the longer text still the longer.

    The tokenizer keeps every combination of the pieces that it cuts off the two texts.
    """
    if min(map(len, pair)) * max(map(len, pair)) <= (4 * longest) ** 2:
        return tuple(pair)
    offsets = [each.offsets for each in tokenizer.encode_batch(pair, add_special_tokens=False)]
    trimmed = []
    for text, own, other in zip(pair, offsets, offsets[::-1], strict=True):
        kept = longest + _MARGIN * (1 + (len(own) > len(other)))
        if len(own) > kept:
            text = text[: own[kept - 1][1]] if direction == "right" else text[own[-kept][0] :]
        trimmed.append(text)
    return tuple(trimmed)


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"
