"""Texts, and the tokens that one model's tokenizer makes of them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from secateur.data.image_shape import Floats, ImageShape
from secateur.data.samples import Array, Ints, Samples
from secateur.spec.errors import InvalidModelError, MismatchError
from secateur.spec.models import Card
from secateur.spec.text import ENCODING_FIELDS

CHUNK = 512
MARGINS = "margins"
"""The key, in the `named` of plain lines, of the white space before each."""
_SPARE_TOKENS = 16  # cutting a text may change how its last word is split
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True, eq=False)
class Texts(Samples):
    """`inputs` is (N, 1) strings, or (N, 2) for pairs."""

    shape: tuple[int, ...] | None = ()
    class_numbers: Array | None = None
    """The number that each class stands for, where all do, as 0 and 1 for duplicates."""
    _tokens: dict[Hashable, Samples] = field(default_factory=dict, init=False)

    def encoded(self, card: Card) -> Samples:
        if card.text is None or card.tokenizer is None:
            raise MismatchError(
                "the dataset holds texts, and the model has no tokenizer; give a text model as "
                "hf:ORG/NAME, as the folder that save_pretrained writes, or as its "
                "model.safetensors; or give token ids as arrays"
            )
        info = card.task_info
        key = card.tokenizer, card.text, info.encoder, info.windowed and card.classes
        if key not in self._tokens:
            self._tokens[key] = resolve_name(info.encoder)(self, card)
        return self._tokens[key]

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        raise MismatchError("the dataset holds texts, and this step needs images")

    def mask(self, index: int) -> tuple[str, Array]:
        raise AssertionError("texts have no masks")

    def describe(self, index: int) -> str:
        return " | ".join(map(shortened, self.inputs[index]))

    def joined(self) -> str:
        """As one document. Lines of plain files are laid out as they were there."""
        if MARGINS in self.named:
            return "".join(self.named[MARGINS] + self.inputs[:, 0])[1:]
        return "\n".join(self.inputs.flat)

    def label(self, index: int, classes: Sequence[str]) -> str | None:
        """One sample's label in words."""
        if self.labels is not None:
            return classes[self.labels[index]]
        if self.targets is None:
            return None
        row = self.targets[index]
        return ", ".join(compress(classes, row) if classes else (f"{n:.4g}" for n in row))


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

    def as_given(self, index: int) -> tuple[Ints, dict[str, Any]]:
        """The rows that the report's code makes of this row's text, and the values of its slots."""
        first, *second = map(str, self.inputs[index])
        return np.array([index]), {"sample": (first, *second) if second else first}


def encode(given: Texts, card: Card) -> Tokens:
    """A row for each text or pair, cut to the model's length. An embedder has a pair in two."""
    assert card.text
    if given.targets is not None and given.targets.dtype == object:  # another task's spans
        given = replace(given, targets=None)
    apart = given.inputs.shape[1] == 2 and not card.text.joins_pairs
    texts = given.inputs.reshape(-1, 1) if apart else given.inputs
    named, notes = tokenize(texts + objects([card.text.prompt, ""][: texts.shape[1]]), card)
    return Tokens(
        inputs=texts,
        named=named,
        labels=None if apart else given.labels,
        targets=_pair_targets(given) if apart else given.targets,
        paired=apart,
        groups=np.arange(len(texts)) // 2 if apart else None,
        notes=notes,
    )


def tokenize(texts: Array, card: Card) -> tuple[Mapping[str, Array], tuple[str, ...]]:
    """Each input that a text model may take, and a note if any texts were cut."""
    assert card.text
    (tokenizer, pad_id, direction), longest = tokenizer_of(card), card.text.max_length
    rows, cut = [], 0
    for start in range(0, len(texts), CHUNK):
        tokenizer.no_truncation()
        given = [
            _trimmed(row, tokenizer, longest, direction) if len(row) == 2 else row[0]
            for row in texts[start : start + CHUNK].tolist()
        ]
        tokenizer.enable_truncation(longest, direction=direction)
        for each in tokenizer.encode_batch(given):
            rows.append(np.array([each.ids, each.type_ids], np.int32))
            cut += bool(each.overflowing)
    note = f"{cut:,} of {len(texts):,} texts were cut to the model's {longest} tokens."
    return padded(rows, pad_id), (note,) * bool(cut)


def tokenizer_of(card: Card) -> tuple[Tokenizer, int, str]:
    """One that neither pads nor cuts, with the id that it padded with and the side that it cut."""
    try:
        tokenizer = Tokenizer.from_str(card.tokenizer or "")
    except Exception as error:  # the library has no errors of its own
        raise InvalidModelError(f"the model's tokenizer is damaged ({error!s:.200})") from None
    pad_id = (tokenizer.padding or {}).get("pad_id", 0)
    direction = (tokenizer.truncation or {}).get("direction", "right")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, pad_id, direction


def padded(rows: Sequence[Array], pad_id: int) -> Mapping[str, Array]:
    """From each row's (2, tokens) ids and segments to the inputs that a text model may take."""
    lengths = np.array([row.shape[1] for row in rows])
    real = np.arange(max(lengths.max(), 2)) < lengths[:, None]
    ids, segments = np.full(real.shape, pad_id, np.int32), np.zeros(real.shape, np.int8)
    ids[real], segments[real] = np.concatenate(rows, axis=1)
    fields = {"ids": ids, "attention_mask": real, "type_ids": segments}
    return {name: fields[key] for name, key in ENCODING_FIELDS.items()}


def objects(values: Iterable[Any]) -> Array:
    """An array of one axis, whatever its items are."""
    return np.fromiter(values, object)


def shortened(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _pair_targets(pairs: Texts) -> Array | None:
    """(2N, 2): for each text, its pair's score and its pair's number."""
    if pairs.labels is not None and pairs.class_numbers is not None:
        scores = pairs.class_numbers[pairs.labels]
    elif pairs.targets is not None and pairs.targets.shape[1] == 1:
        scores = pairs.targets[:, 0]
    else:
        return None
    return np.stack([scores, np.arange(len(pairs))], 1).astype(np.float32).repeat(2, axis=0)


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
        kept = longest + _SPARE_TOKENS * (1 + (len(own) > len(other)))
        if len(own) > kept:
            text = text[: own[kept - 1][1]] if direction == "right" else text[own[-kept][0] :]
        trimmed.append(text)
    return tuple(trimmed)
