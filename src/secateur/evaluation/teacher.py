"""A teacher: another model, made to answer in the student's terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.image_shape import convert
from secateur.evaluation.inference import Predictor
from secateur.model.module import Model
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.tasks import task_of


class Teacher:
    """Takes the student's batches, and gives the reference for the student's output."""

    def __init__(self, model: Model, student: Card, device: torch.device) -> None:
        self._student, self._align = student, alignment(model.card, student)
        self._predictor = Predictor(model, device)

    def teach(self, batch: Batch) -> tuple[Any, Tensor | None]:
        """The reference, and the teacher's features if it shows any."""
        return self(batch), None

    def __call__(self, batch: Batch) -> Any:
        inputs, card = list(batch.inputs), self._predictor.model.card
        if not card.inputs or card.takes_images:
            inputs[batch.main] = convert(batch.main_input, self._student, card)
        return self._align(self._predictor(replace(batch, inputs=tuple(inputs))))


def alignment(teacher: Card, student: Card) -> Callable[[Any], Any]:
    """The task's `align_teacher`. Refuses a teacher that cannot teach this student."""
    theirs, ours = (
        [f"{i.name} ({i.dtype})" for i in card.signature] for card in (teacher, student)
    )
    if theirs != ours:
        raise MismatchError(
            f"teacher: it takes {', '.join(theirs)} and the student takes {', '.join(ours)}; "
            "give a teacher with the same inputs"
        )
    vocabularies = [_vocabulary(card.tokenizer) for card in (teacher, student) if card.tokenizer]
    if any(each != vocabularies[0] for each in vocabularies):
        raise MismatchError(
            "teacher: its vocabulary is not the student's, so it would misread the student's "
            "tokens; give a teacher with the same tokenizer"
        )
    return task_of(student).align_teacher(teacher)


def _vocabulary(tokenizer: str) -> dict[str, int]:
    return dict(Tokenizer.from_str(tokenizer).get_vocab(with_added_tokens=False))
