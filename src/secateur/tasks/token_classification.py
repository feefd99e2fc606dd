"""A tag for each word, from (N, L, C) logits. A word has the tag of its first token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.dataset import IGNORE
from secateur.data.split import Split
from secateur.data.tagging import TaggedWindows, in_words
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.class_names import numbered
from secateur.spec.evaluation import ClassScore
from secateur.spec.models import Card
from secateur.spec.previews import ChangedAnswer, ClassChange
from secateur.spec.tags import Entity, Tag, entities, parse_tags
from secateur.tasks.base import Side, Task, real_tokens, some_of
from secateur.tasks.class_scores import ClassScores, class_columns, to_logits, worst_first
from secateur.tasks.confusion import ConfusionMatrix, class_score
from secateur.tasks.metric import Metric, Rows
from secateur.tasks.outputs import AnyOutputs, Fidelity

_PRIME = 2**31 - 1


@dataclass(frozen=True)
class TokenClassification(ClassScores):
    samples: TaggedWindows | None = None
    """Those that are scored. Token ids in arrays have no words, and so no entities."""

    batch_size = 32

    @classmethod
    def fits(cls, model: Model) -> bool:
        shape, card = model.output_shape, model.card
        per_token = len(shape) == 3 and shape[:2] == (SHAPE_BATCH, *card.input_size)
        return card.modality == "text" and per_token and shape[2] > 1

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return False  # a model's head says so

    def for_split(self, split: Split) -> Self:
        known = isinstance(split.samples, TaggedWindows)
        return replace(self, samples=split.samples) if known else self  # type: ignore[arg-type]

    def count_classes(self, model: Model) -> int:
        return model.output_shape[2]

    def scores(self, output: Any) -> Tensor:
        """(N, C, L)."""
        return to_logits(self.main(output), self.card).transpose(1, 2)

    def metric(self) -> Metric:
        return EntityF1(self)

    def label_free_metric(self) -> Metric:
        return Fidelity() if self.samples is None else EntityF1(self, against_input=True)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        if self.samples is None:
            return AnyOutputs(self.card).as_labels(output, batch)
        return self.decide(output)

    def answers(self, output: Any, batch: Batch) -> Tensor:
        """One number for each row's tags, since batches differ in length."""
        tags = (1 + self.decide(output)) * real_tokens(batch)
        if self.samples is not None:
            tags *= tags.new_tensor(self.samples.word_at[batch.places, : tags.shape[1]] >= 0)
        weights = np.random.default_rng(0).integers(1, _PRIME, tags.shape[1])
        return (tags * tags.new_tensor(weights)).sum(1) % _PRIME

    def reads_alike(self, variables: Mapping[str, Any], output: Any) -> bool:
        """By the first window's words, which the later ones do not change."""
        if "tags" not in variables:
            return True
        words, tags = variables["first"].word_ids, self.decide(output)[0].tolist()
        return all(variables["tags"][w] == tags[words.index(w)] for w in {*words} - {None})

    def counts(self, batch: Batch) -> Tensor:
        """Every token: a teacher has something to say of those that bear no label too."""
        return real_tokens(batch).sum(1).float()

    def loss_weights(self, batch: Batch) -> Tensor:
        if batch.labels is None or self.class_weights is not None:
            return super().loss_weights(batch)
        return (batch.labels != IGNORE).sum(1).float()

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        odds = self.scores(reference).softmax(1)
        lost = odds.amax(1) - odds.gather(1, self.decide(output)[:, None])[:, 0]
        return self.mean_by_sample(lost, batch)

    def mean_by_sample(self, values: Tensor, batch: Batch) -> Tensor:
        return values.float().where(real_tokens(batch), 0).sum(1) / self.counts(batch).clamp(min=1)

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        noise = super().shape_noise(noise, output, batch, is_main)
        if not is_main:
            return noise
        real = real_tokens(batch)[:, None]
        return noise * real * (output.shape[2] / real.sum(2, keepdim=True).clamp(min=1)).sqrt()

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        Task.align_teacher(self, teacher)
        columns = class_columns(teacher, self.card)
        return lambda output: self.main(output)[..., columns]

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        was, now = (side.evaluation.metrics.get("entity_f1") for side in (before, after))
        if not (isinstance(was, EntityF1) and isinstance(now, EntityF1)):
            return {}
        changed = [n for n, found in was.found.items() if found != now.found[n]]
        kinds = [
            ClassChange(name=a.name, support=a.support, before=a.f1 or 0.0, after=b.f1 or 0.0)
            for a, b in zip(was.per_kind(), now.per_kind(), strict=True)
            if a.support and split.labelled
        ]
        return {
            "classes": worst_first(kinds),
            "class_score": "F1",
            "changes": tuple(was.change_to(now, sentence) for sentence in some_of(changed)),
            "about_changes": f"The entities of {len(changed):,} of the {len(was.found):,} texts "
            "changed. These were drawn from them at random.",
        }


class EntityF1(ConfusionMatrix):
    """The micro-averaged F1 of whole entities, as conlleval and seqeval have it.

    The matrix is of the words' tags, for the loss and for an early look at chance.
    """

    name = "entity_f1"

    def __init__(self, task: TokenClassification, *, against_input: bool = False) -> None:
        super().__init__(task.logits)
        self._samples, self._against_input = task.samples, against_input
        self._tags = parse_tags(task.card.classes or numbered(task.card.class_count))
        self._kinds = [*dict.fromkeys(tag.kind for tag in self._tags if tag.kind)]
        self._said: dict[int, list[Tag]] = {}
        self._references: dict[int, list[Tag]] = {}

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """Each row's place. Its words' tags go to its sentence, which may have more windows."""
        assert batch.labels is not None
        logits = self.logits(output, batch)
        self.count(logits, batch.labels)
        if self._samples is not None:
            self._note(self._said, logits.argmax(1), batch)
            if self._against_input:
                self._note(self._references, batch.labels, batch)
        return torch.zeros(len(batch))

    @cached_property
    def found(self) -> dict[int, list[Entity]]:
        """The model's entities in each sentence."""
        return {sentence: entities(self._said[sentence]) for sentence in sorted(self._said)}

    @cached_property
    def rows(self) -> Rows:
        """(sentences, 3, kinds): the entities that are right, that there are, and that it found."""
        rows = np.zeros((len(self.found), 3, len(self._kinds)), np.int32)
        for row, (sentence, found) in zip(rows, self.found.items(), strict=True):
            true = self._true(sentence)
            for counts, each in zip(row, ({*found} & {*true}, true, found), strict=True):
                for entity in each:
                    counts[self._kinds.index(entity.kind)] += 1
        return rows

    def score_of(self, rows: Rows) -> float:
        right, true, found = rows.sum((0, 2)).tolist()
        return 2 * right / (true + found) if true + found else float(self._against_input)

    def trivial_score(self) -> float:
        return float(not self.rows[:, 1].any())

    def per_kind(self) -> tuple[ClassScore, ...]:
        totals = zip(self._kinds, self.rows.sum(0).T.tolist(), strict=True)
        return tuple(class_score(n, kind, *counts) for n, (kind, counts) in enumerate(totals))

    def breakdown(self, card: Card) -> dict[str, Any]:
        return {"per_class": self.per_kind()}

    def change_to(self, after: "EntityF1", sentence: int) -> ChangedAnswer:
        samples = self._samples
        assert samples is not None
        row = samples.rows_of(sentence)[0]

        def shown(found: Sequence[Entity]) -> str:
            return in_words(found, samples.inputs[row, 0], samples.words[sentence])

        return ChangedAnswer(
            text=samples.describe(row),
            label=None if self._against_input else shown(self._true(sentence)),
            before=shown(self.found[sentence]),
            after=shown(after.found[sentence]),
        )

    def _true(self, sentence: int) -> list[Entity]:
        if self._against_input:
            return entities(self._references[sentence])
        assert self._samples is not None and self._samples.entities is not None
        return self._samples.entities[sentence]

    def _note(self, sentences: dict[int, list[Tag]], outputs: Tensor, batch: Batch) -> None:
        samples = self._samples
        assert samples is not None
        for row, own in zip(batch.places, outputs.tolist(), strict=True):
            sentence = int(samples.groups[row])
            tags = sentences.setdefault(sentence, [Tag("O")] * len(samples.words[sentence]))
            for token in np.flatnonzero(samples.word_at[row] >= 0):
                tags[samples.word_at[row, token]] = self._tags[own[token]]
