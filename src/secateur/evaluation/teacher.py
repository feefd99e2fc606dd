"""A teacher: another model, made to answer in the student's terms."""

import torch
from torch import Tensor

from secateur.data.feed import convert
from secateur.evaluation.inference import Predictor
from secateur.model.module import Model
from secateur.spec.classes import find_classes
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.train.hints import expose


class Teacher:
    """Takes the student's images, and gives logits for the student's classes in their order."""

    def __init__(self, model: Model, student: Card, device: torch.device) -> None:
        self._student = student
        self._columns = torch.tensor(class_columns(model.card, student), device=device)
        self._predictor = Predictor(model, device)

    def teach(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits, and the features if it shows any."""
        return self(images), None

    def __call__(self, images: Tensor) -> Tensor:
        logits = self._predictor(convert(images, self._student, self._predictor.model.card))
        return logits.index_select(1, self._columns)


class HintingTeacher(Teacher):
    """One that takes the student's images as they are, and shows its last feature map too."""

    def __init__(self, model: Model, student: Card, device: torch.device) -> None:
        super().__init__(model, student, device)
        expose(self._predictor.model)

    @torch.no_grad()
    def teach(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, features = self._predictor.model(images)
        return logits.float().index_select(1, self._columns), features


def class_columns(teacher: Card, student: Card) -> list[int]:
    """For each of the student's classes, the teacher's output. Refuses a teacher that lacks one."""
    if teacher.task != student.task or teacher.num_classes is None or student.num_classes is None:
        raise MismatchError(
            f"teacher: its task is {teacher.task or 'unknown'} and the student's is "
            f"{student.task or 'unknown'}; give a teacher for the same task"
        )
    if teacher.classes and student.classes and teacher.classes != student.classes:
        found = find_classes(student.classes, teacher.classes)
        if missing := [name for name in student.classes if not found.get(name)]:
            raise MismatchError(
                f"teacher: it has other classes than the student, and lacks {len(missing)} of "
                f"them, such as {missing[0]!r}; give a teacher trained on the same classes, or "
                "load it with the right `classes`"
            )
        return [teacher.class_offset + found[name][0] for name in student.classes]
    theirs, ours = (
        teacher.num_classes - teacher.class_offset,
        student.num_classes - student.class_offset,
    )
    if theirs != ours:
        raise MismatchError(
            f"teacher: it has {theirs} classes and the student has {ours}; give a teacher trained "
            "on the same classes, or load it with `classes` or `class_offset` to say which is which"
        )
    return list(range(teacher.class_offset, teacher.num_classes))
