"""Questions whose answers are spans of a context, and the windows that a model reads of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from secateur.data.samples import IGNORE, Array
from secateur.data.texts import Texts, shortened, tokenizer_of
from secateur.data.windows import Windows, in_windows
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.text import window_of

NO_ANSWER = "no answer"


class AnswerSpan(NamedTuple):
    text: str
    start: int | None
    """Its place in the context, if it is there as it is written."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Questions(Texts):
    """`inputs` is (N, 2) questions and contexts. `targets` has the right answers to each."""

    abstains: bool = False
    """Whether some have none, as in SQuAD 2.0, so that a model may give none."""

    def label(self, index: int, classes: Sequence[str]) -> str | None:
        if self.targets is None:
            return None
        return next((shortened(answer.text) for answer in self.targets[index]), NO_ANSWER)


@dataclass(frozen=True, kw_only=True, eq=False)
class QuestionWindows(Windows):
    """`targets` is (N, 2): the answer's first and last token, or 0 where a window lacks it."""

    offsets: list[Array]
    """For each window, (tokens, 2): where each token lies in the context, or -1."""
    answers: Array | None
    """The right ones to each question, where they are known."""
    abstains: bool


def encode(given: Texts, card: Card) -> QuestionWindows:
    if given.inputs.shape[1] != 2:
        raise MismatchError(
            "the model answers a question from a context, and the dataset has single texts; give "
            "the columns `question` and `context`, or SQuAD's JSON"
        )
    pairs, cut = _with_short_questions(given.inputs, card)
    encodings, fields = in_windows(pairs, card)
    offsets = [
        np.where([[part == 1] for part in one.sequence_ids], one.offsets, -1).astype(np.int32)
        for each in encodings
        for one in each
    ]
    answers, targets = given.targets if isinstance(given, Questions) else None, None
    if answers is not None:
        windows = zip(answers[fields["groups"]], offsets, strict=True)
        targets = np.array([_tokens_of(*window) for window in windows])
    return QuestionWindows(
        **fields,
        targets=targets,
        notes=(f"{cut:,} of {len(given):,} questions were cut to fit a window.",) * bool(cut),
        offsets=offsets,
        answers=answers,
        abstains=isinstance(given, Questions) and given.abstains,
    )


def _with_short_questions(pairs: Array, card: Card) -> tuple[Array, int]:
    """Windows move on only if the question leaves more room than they overlap by."""
    assert card.text
    tokenizer, (length, overlap) = tokenizer_of(card)[0], window_of(card.text, pairs=True)
    room = length - overlap - tokenizer.num_special_tokens_to_add(True)
    most, pairs, cut = max(1, 3 * room // 4), pairs.copy(), 0
    encodings = tokenizer.encode_batch(pairs[:, 0].tolist(), add_special_tokens=False)
    for pair, encoding in zip(pairs, encodings, strict=True):
        if len(encoding) > most:
            pair[0], cut = pair[0][: encoding.offsets[most - 1][1]], cut + 1
    return pairs, cut


def _tokens_of(answers: Sequence[AnswerSpan], offsets: Array) -> tuple[int, int]:
    placed = [
        (each.start, each.start + len(each.text)) for each in answers if each.start is not None
    ]
    if answers and not placed:
        return IGNORE, IGNORE
    starts, ends = offsets[offsets[:, 0] >= 0].T
    for start, end in placed if len(starts) else ():
        tokens = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        if len(tokens) and starts[0] <= start and end <= ends[-1]:
            return int(tokens[0]), int(tokens[-1])
    return 0, 0
