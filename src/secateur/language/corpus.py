"""A job's text as one model's tokens: what it calibrates on, chooses by and is scored on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from secateur.data.dataset import Dataset
from secateur.data.layouts.chats import MESSAGES, Chat
from secateur.data.texts import Texts
from secateur.language.decoder import Decoder
from secateur.language.sampling import continued
from secateur.span import Span
from secateur.spec.base import suggest
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.events import Reporter

OWN_TEXT = "self-written"
"""What stands for a split's name where there is no data."""

WINDOW = 512
"""The most tokens in a passage of plain text."""
_LONGEST_CHAT = 2048
_CALIBRATION, _REPORT, _HOLDOUT = 20, 12, 8  # in windows
_HELD_OUT = 0.1  # of the training texts, where there is no validation split to choose by
_OWN_PASSAGES, _OWN_LENGTH = 48, 112
_TOKEN_CHARACTERS = 3.5  # a little under English's, so that a piece mostly fits one window


class Passage(NamedTuple):
    ids: Tensor
    scored: Tensor
    """For each token, whether the model is judged on predicting it."""

    @classmethod
    def whole(cls, ids: Sequence[int] | Tensor) -> "Passage":
        return cls(torch.as_tensor(ids), torch.arange(len(ids)) > 0)


@dataclass
class Passages:
    model: Decoder
    dataset: Dataset | None
    seed: int
    device: torch.device
    reporter: Reporter
    _written: dict[int, list[Passage]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        splits = self.dataset.splits if self.dataset else {}
        self._splits = {name: texts for name, texts in splits.items() if isinstance(texts, Texts)}
        if len(self._splits) < len(splits):
            raise MismatchError(
                "the model reads text, and the dataset holds none; give a text file, a table with "
                "a column of texts, or chats as `messages`"
            )
        self.report_split = next((n for n in ("test", "val", "train") if n in splits), OWN_TEXT)
        has_own = "val" in splits and self.report_split != "val"
        self.holdout_split = "val" if has_own else "train" if self.can_learn else OWN_TEXT
        if self.holdout_split == "train":
            whole = self._splits.pop("train")
            places = np.arange(len(whole))
            kept, held = np.split(places, [len(whole) - max(1, int(_HELD_OUT * len(whole)))])
            self._splits |= {"train": whole.take(kept), "holdout": whole.take(held)}

    def scored(self, split: str | None = None, count: int | None = None) -> list[Passage]:
        """The passages of a split, by default the report's."""
        if (split := split or self.report_split) == OWN_TEXT:
            return self._own(2)[:count]
        if split not in self._splits:
            known = self.dataset.splits if self.dataset else ()
            raise InvalidRequestError(f"split: there is no {split!r}; {suggest(split, known)}")
        if not (passages := self._first(split, count, _REPORT)):
            raise MismatchError(
                f"the {split} split has nothing to score; give longer texts, or chats in which the "
                "assistant answers"
            )
        return passages

    @cached_property
    def holdout(self) -> list[Passage]:
        """What a search chooses by. Nothing is fitted to it, and the report is not scored on it."""
        name = "holdout" if self.holdout_split == "train" else self.holdout_split
        return (name in self._splits and self._first(name, None, _HOLDOUT)) or self._own(1)

    def calibration(self, count: int | None = None) -> list[Passage]:
        """The user's passages, shuffled with the model's own.

        Fitted to the user's few thousand tokens alone, a model gets worse at all other text. A
        `count` of the user's passages scales the model's own with it.
        """
        given = self._first("train", count, _CALIBRATION) if self.can_learn else []
        own = self._own(0, min(count or _OWN_PASSAGES, _OWN_PASSAGES))
        own += [] if given or count else self._own(3)
        order = np.random.default_rng(self.seed).permutation(len(given) + len(own))
        return [(given + own)[place] for place in order]

    def training(self, count: int) -> list[Passage]:
        return (self.can_learn and self._first("train", count, 0)) or self.calibration()[:count]

    @property
    def can_learn(self) -> bool:
        return self.report_split != "train" and len(self._splits.get("train", ())) > 1

    def _first(self, split: str, count: int | None, windows: int) -> list[Passage]:
        """So many passages in a seeded order, or else as many as fill those windows."""
        passages = (each for each in self._passages(self._splits[split]) if each.scored.any())
        if count:
            return list(islice(passages, count))
        taken, left = [], windows * WINDOW
        for passage in passages:
            taken.append(passage)
            if (left := left - len(passage.ids)) <= 0:
                break
        return taken

    def _passages(self, texts: Texts) -> Iterator[Passage]:
        random, templated = np.random.default_rng(self.seed), self.model.tokenizer.chat_template
        if MESSAGES in texts.named:
            if not templated:
                raise MismatchError(
                    "the dataset holds chats, and the model has no chat template; give its "
                    "instruction-tuned version, or plain text"
                )
            return map(self._chat, texts.named[MESSAGES][random.permutation(len(texts))])
        if texts.inputs.shape[1] == 2 and templated:
            pairs = texts.inputs[random.permutation(len(texts))]
            return (self._chat([_turn("user", q), _turn("assistant", a)]) for q, a in pairs)
        return self._windows(texts.joined(), random)

    def _windows(self, text: str, random: np.random.Generator) -> Iterator[Passage]:
        """From all over the text. Only what is taken is tokenised."""
        opening = self.model.opening
        room = min(WINDOW, self.model.architecture.context) - len(opening)
        most = int(room * _TOKEN_CHARACTERS)
        # A piece ends before a space, unless the script has none.
        pieces = re.findall(rf".{{{most // 2},{most}}}(?=\s|\Z)|.{{1,{most}}}", text, re.DOTALL)
        for place in random.permutation(len(pieces)):
            ids = self._encode(pieces[place]).input_ids
            for part in np.array_split(ids, -(-len(ids) // room) or 1):
                yield Passage.whole(opening + part.tolist())

    def _chat(self, chat: Chat) -> Passage:
        """The assistant's words are scored, and the token that ends each of its turns."""
        text, end = self._render(chat), 0
        encoded = self._encode(text)
        ids, spans = torch.tensor(encoded.input_ids), torch.tensor(encoded.offset_mapping)
        special = torch.isin(ids, torch.tensor([*self.model.tokenizer.added_tokens_decoder]))
        scored = torch.zeros(len(ids), dtype=torch.bool)
        for place, message in enumerate(chat):
            if place and message["role"] == "assistant":
                # A template may trim a turn, or add to it once it is the last.
                prompt = self._render(chat[:place], prompting=True)
                shared = sum(takewhile(bool, map(str.__eq__, text, prompt)))
                words = message["content"].strip()
                if (start := text.find(words, max(end, shared))) >= 0:
                    end = start + len(words)
                    inside = (spans[:, 1] > start) & (spans[:, 0] < end)
                    scored |= inside | (inside.roll(1) & special)
        scored[0] = False
        longest = min(_LONGEST_CHAT, self.model.architecture.context)
        if len(ids) > longest:
            self.reporter.warn(f"Chats of more than {longest:,} tokens were cut to that length.")
        return Passage(ids[:longest], scored[:longest])

    def _render(self, chat: Chat, *, prompting: bool = False) -> str:
        try:
            return self.model.tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=prompting
            )
        except TemplateError as error:
            raise MismatchError(
                f"the model's chat template refuses a chat ({error!s:.200}); give the roles, and "
                "the order, that it was trained on"
            ) from None

    def _encode(self, text: str) -> Any:
        encoded = self.model.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if (highest := max(encoded.input_ids, default=0)) >= self.model.tokens:
            raise MismatchError(
                f"a text holds {self.model.tokenizer.decode(highest)!r}, a token that the model "
                "has no embedding for; take it out"
            )
        return encoded

    def _own(self, draw: int, count: int = _OWN_PASSAGES) -> list[Passage]:
        """Text that the model writes. Each `draw` gives other text.

        Half starts from a random token (LLM-QAT; Liu et al., 2023). If there is a chat template,
        the rest starts where a user would, so that it asks itself a question (Magpie; Xu et al.).
        """
        if len(self._written.get(draw, ())) != count:
            model, random = self.model.in_float(), torch.Generator()
            random.manual_seed(self.seed + (draw << 16))
            length = min(_OWN_LENGTH, model.architecture.context)
            firsts = torch.randint(model.tokens, (count,), generator=random).tolist()
            prompts = [[*model.opening, first] for first in firsts]
            if model.tokenizer.chat_template:
                asking = self._render([_turn("user", "\0")]).partition("\0")[0]
                ids = self._encode(asking).input_ids[: length // 2]
                prompts[1::2] = [ids or prompt for prompt in prompts[1::2]]
            texts = continued(model, prompts, length, self.device, Span(self.reporter), random)
            self._written[draw] = [Passage.whole(ids) for ids in texts]
        return list(self._written[draw])


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
