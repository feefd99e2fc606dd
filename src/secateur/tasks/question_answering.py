"""The span of a context that answers a question, from logits for its first and its last token."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.dataset import IGNORE
from secateur.data.questions import NO_ANSWER, QuestionWindows
from secateur.data.split import Split
from secateur.data.texts import shortened
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.previews import ChangedAnswer
from secateur.spec.text import LONGEST_ANSWER
from secateur.spec.training import Distill, Training
from secateur.tasks.base import Side, Task, real_tokens, some_of
from secateur.tasks.class_scores import softmax_noise
from secateur.tasks.metric import Mean, Metric, Rows
from secateur.tasks.outputs import AnyOutputs, Fidelity

_ENDS = "start_logits", "end_logits"
_PADDING = -1e4  # a logit that no softmax notices, and that float16 can hold
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LEAST_SKILL = 0.1  # an F1 that a random span of a short context may reach


@dataclass(frozen=True)
class QuestionAnswering(Task):
    temperature: float = 1.0
    samples: QuestionWindows | None = None
    """Those that are scored. Token ids in arrays have no text to answer with."""

    batch_size = 16

    @classmethod
    def fits(cls, model: Model) -> bool:
        outputs, card = model.shapes[model.graph.output], model.card
        named = isinstance(outputs, Mapping) and (*outputs,) == _ENDS
        per_token = model.output_shape == (SHAPE_BATCH, *card.input_size)
        return card.modality == "text" and named and per_token

    def for_split(self, split: Split) -> Self:
        known = isinstance(split.samples, QuestionWindows)
        return replace(self, samples=split.samples) if known else self  # type: ignore[arg-type]

    def for_training(self, step: Training, split: Split | None) -> Self:
        return (
            replace(self, temperature=step.temperature or 1) if isinstance(step, Distill) else self
        )

    def metric(self) -> Metric:
        return AnswerScore("answer_f1", self)

    def other_metrics(self) -> list[Metric]:
        return [AnswerScore("exact_match", self)]

    def label_free_metric(self) -> Metric:
        if self.samples is None:
            return Fidelity()
        return AnswerScore("answer_f1", self, against_input=True)

    def logits(self, output: Any, batch: Batch) -> Tensor:
        """(N, L, 2): of each token as the first, and as the last."""
        both = torch.stack([output[name] for name in _ENDS], 2)
        return both.where(real_tokens(batch)[..., None], _PADDING)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        logits = self.logits(output, batch)
        losses = functional.cross_entropy(
            logits, batch.labels, ignore_index=IGNORE, reduction="none"
        )
        return losses.mean(1)

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The KL over a window's tokens, and a tenth of the plain error.

        A softmax forgets the logits' level, by which windows compete with each other.
        """
        ours, theirs = (
            (self.logits(each, batch) / self.temperature).log_softmax(1)
            for each in (output, reference)
        )
        kl = (theirs.exp() * (theirs - ours)).sum(1).mean(1) * self.temperature**2
        return kl + 0.1 * super().divergence(output, reference, batch)

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        odds, said = self.logits(reference, batch).softmax(1), self.logits(output, batch).argmax(1)
        return (odds.amax(1) - odds.gather(1, said[:, None])[:, 0]).mean(1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        real = real_tokens(batch)
        return softmax_noise(noise, output.where(real, _PADDING)) * real

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        if self.samples is None:
            return AnyOutputs(self.card).as_labels(output, batch)
        return self.best_spans(output, batch)

    def best_spans(self, output: Any, batch: Batch) -> Tensor:
        """(N, 4): a window's best score, that of no answer, and the best span's characters."""
        assert self.samples is not None
        starts, ends = self.logits(output, batch).nan_to_num(_PADDING).cpu().unbind(2)
        offsets = torch.full((*starts.shape, 2), -1)
        for own, row in zip(offsets, batch.places, strict=True):
            own[: len(self.samples.offsets[row])] = torch.from_numpy(self.samples.offsets[row])
        none = starts[:, 0] + ends[:, 0]
        starts, ends = (x.where(offsets[..., 0] >= 0, -torch.inf) for x in (starts, ends))
        reach = functional.pad(ends, (0, LONGEST_ANSWER - 1), value=-torch.inf)
        scores = starts[..., None] + reach.unfold(1, LONGEST_ANSWER, 1)  # (N, first, length - 1)
        best, place = scores.flatten(1).max(1)
        rows, first = torch.arange(len(batch)), place // LONGEST_ANSWER
        span = offsets[rows, first, 0], offsets[rows, first + place % LONGEST_ANSWER, 1]
        return torch.stack([x.double() for x in (best, none, *span)], 1)

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        was, now = (side.evaluation.metrics.get("answer_f1") for side in (before, after))
        if not (isinstance(was, AnswerScore) and isinstance(now, AnswerScore)):
            return {}
        changed = [n for n, answer in was.said.items() if answer != now.said[n]]
        return {
            "changes": tuple(was.change_to(now, question) for question in some_of(changed)),
            "about_changes": f"{len(changed):,} of the {len(was.said):,} answers changed. These "
            "were drawn from them at random.",
        }


def normalised(answer: str) -> list[str]:
    """Its words as SQuAD's script compares them: without case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()


def word_f1(said: list[str], right: list[str]) -> float:
    shared = (Counter(said) & Counter(right)).total()
    return 2 * shared / (len(said) + len(right)) if said and right else float(said == right)


_SCORES: dict[str, Callable[[list[str], list[str]], float]] = {
    "answer_f1": word_f1,
    "exact_match": lambda said, right: float(said == right),
}


class AnswerScore(Mean):
    """The mean over the questions, each against the right answer that suits it best."""

    def __init__(self, name: str, task: QuestionAnswering, *, against_input: bool = False) -> None:
        super().__init__()
        self.name, self._task, self._against_input = name, task, against_input

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, 5): the row's place and `best_spans`; and against the input, its four too."""
        assert batch.labels is not None
        spans = [self._task.best_spans(output, batch), *[batch.labels] * self._against_input]
        return torch.cat([torch.from_numpy(batch.places).double()[:, None], *spans], 1)

    @cached_property
    def said(self) -> dict[int, str]:
        """The model's answer to each question. It is empty where it gives none."""
        return self._answers(super().rows[:, :5])

    @cached_property
    def rows(self) -> Rows:
        score, scores = _SCORES[self.name], []
        for question, said in self.said.items():
            right = [*filter(None, map(normalised, self._right[question]))] or [[]]
            scores.append(max(score(normalised(said), each) for each in right))
        return np.array(scores)

    def trivial_score(self) -> float:
        """Of never answering."""
        return float(np.mean([not any(self._right[question]) for question in self.said]))

    def chance(self) -> float | None:
        return None if self._against_input else max(_LEAST_SKILL, self.trivial_score())

    def change_to(self, after: "AnswerScore", question: int) -> ChangedAnswer:
        right = None if self._against_input else next(iter(self._right[question]), NO_ANSWER)
        return ChangedAnswer(
            text=self._samples.describe(self._samples.rows_of(question)[0]),
            label=right and shortened(right),
            before=shortened(self.said[question]) or NO_ANSWER,
            after=shortened(after.said[question]) or NO_ANSWER,
        )

    @property
    def _samples(self) -> QuestionWindows:
        assert self._task.samples is not None
        return self._task.samples

    @cached_property
    def _right(self) -> Mapping[int, Sequence[str]]:
        if self._against_input:
            theirs = self._answers(super().rows[:, [0, 5, 6, 7, 8]])
            return {question: [answer] for question, answer in theirs.items()}
        answers = self._samples.answers
        assert answers is not None
        return {question: [each.text for each in answers[question]] for question in self.said}

    def _answers(self, spans: Rows) -> dict[int, str]:
        """The best span of any window, unless every window prefers to give none."""
        samples, windows = self._samples, defaultdict[int, list[Rows]](list)
        for window in spans[spans[:, 0].argsort()]:
            windows[int(samples.groups[int(window[0])])].append(window)
        answers = {}
        for question, own in windows.items():
            row, best, _, start, end = max(own, key=lambda window: window[1])
            abstains = samples.abstains and min(window[2] for window in own) > best
            context = samples.inputs[int(row), 1]
            answers[question] = "" if abstains else context[int(start) : int(end)].strip()
        return answers
