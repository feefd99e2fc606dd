"""Feature distillation on the teacher's last feature map, after FitNets (Romero et al., 2015).

No adapter is learnt. It is used only where the student's features already resemble the teacher's,
as a compressed model's do, which is found by comparing them on some samples. A student with fewer
pixels or tokens has no such map, and is matched on the pooled features that its head reads.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.evaluation.inference import Predictor, positions
from secateur.evaluation.teacher import Teacher
from secateur.model.graph import Value, main_output
from secateur.model.inputs import real_positions
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.models import Card
from secateur.tasks import task_of

_IMAGES, _PIXELS = 128, 2**20  # the most that the two models are compared on
_MOST_ERROR = 0.7  # of the teacher's variance. Unrelated features miss by about all of it


@dataclass(frozen=True)
class Hint:
    scale: float
    """The term's weight, over the variance of the teacher's features."""
    axis: int
    columns: Tensor
    """Along `axis`, the teacher's channel for each of the student's."""
    pooled: bool = False
    """Whether the features are those that the head reads, and not the last map."""
    coarser: bool = False
    """Whether the student has fewer pixels or tokens."""
    gain: float = 1.0
    """What the student's features are multiplied by: a smaller map pools to other sizes."""

    def sum(self, ours: Tensor, theirs: Tensor, batch: Batch) -> Tensor:
        """The term, summed over the samples."""
        theirs = theirs.index_select(self.axis, self.columns.to(theirs.device))
        errors = (self.gain * ours.float() - theirs.float()).square()
        if batch.mask is not None:
            errors = _by_channel(errors, self.axis, batch)
        return self.scale * len(ours) * errors.mean()


class HintingTeacher(Teacher):
    """A teacher that takes the student's inputs as they are, and shows its features."""

    def __init__(self, model: Model, student: Card, device: torch.device, hint: Hint) -> None:
        super().__init__(model, student, device)
        expose(self._predictor.model, hint.pooled)

    def teach(self, batch: Batch) -> tuple[Any, Tensor | None]:
        output, features = self._predictor(batch)
        return self._align(output), features


def last_map(model: Model) -> Value | None:
    """What a classifier pools or flattens on the way to its head."""
    graph, value = model.graph, main_output(model.graph.output)
    while value.name not in graph.inputs:
        shape = model.shapes[value].shape
        if sum(size > 1 for size in shape[1:]) > 1:
            return value
        sources = [ref for ref in graph.by_name[value.name].operands if graph.is_activation(ref)]
        if len(sources) != 1:
            break
        assert isinstance(sources[0], Value)
        value = sources[0]
    return None


def head_input(model: Model) -> Value | None:
    """What the linear that gives the logits reads."""
    head = model.graph.by_name.get(main_output(model.graph.output).name)
    return head.operand if head and head.kind == "linear" else None


def expose(model: Model, pooled: bool) -> Model:
    """Make a private copy of a model return its logits and its features."""
    features = head_input(model) if pooled else last_map(model)
    model.graph = replace(model.graph, output=(main_output(model.graph.output), features))
    return model


@torch.no_grad()
def find_hint(
    student: Model,
    teacher: Model,
    weight: float,
    split: Split,
    seed: int,
    device: torch.device,
    *,
    brief: bool = False,
) -> Hint | None:
    """`brief` asks a sequence model for its pooled features, which are few enough to keep."""
    card, models = student.card, (student, teacher)
    alike = all(getattr(card, f) == getattr(teacher.card, f) for f in ("input_size", "mean", "std"))
    if not (weight and alike and task_of(card).matches_features):
        return None
    coarser = has_other_positions(student, teacher)
    pooled = coarser or (brief and all(map(head_input, models)) and bool(card.dims))
    if not all(map(head_input if pooled else last_map, models)):
        return None
    count = max(2, min(_IMAGES, _PIXELS // positions(card)))
    batch = next(split.subset(count, seed).batches(count, device=device))
    ours, theirs = (
        expose(Predictor(model, device).model, pooled)(*batch.inputs)[1].float() for model in models
    )
    if ours.ndim != theirs.ndim or len(ours) != len(batch):
        return None
    narrowed = [axis for axis in range(ours.ndim) if ours.shape[axis] != theirs.shape[axis]]
    if narrowed[1:] or 0 in narrowed:
        return None
    axis = narrowed[0] if narrowed else 1 if batch.mask is None else -1
    ours, theirs = (_by_channel(features, axis, batch) for features in (ours, theirs))
    columns = torch.cdist(ours, theirs).argmin(1) if narrowed else torch.arange(len(ours))
    variance = theirs[columns].var().item()
    gain = ((ours * theirs[columns]).sum() / ours.square().sum()).item() if coarser else 1.0
    if not (gain * ours - theirs[columns]).square().mean() < _MOST_ERROR * variance:
        return None
    return Hint(weight / variance, axis, columns, pooled, coarser, gain)


def has_other_positions(student: Model, teacher: Model) -> bool:
    """Whether the student's last map is gone, or differs by more than its channels."""
    ours, theirs = last_map(student), last_map(teacher)
    if ours is None or theirs is None:
        return theirs is not None
    sizes = zip(student.shapes[ours].shape, teacher.shapes[theirs].shape, strict=False)
    return sum(one != other for one, other in sizes) > 1


def _by_channel(features: Tensor, axis: int, batch: Batch) -> Tensor:
    """(channels, positions), without padding."""
    real = real_positions(batch.mask, features.shape, (SHAPE_BATCH, *features.shape[1:]), axis)
    columns = features.movedim(axis, 0).flatten(1)
    return columns if real is None else columns[:, real.movedim(axis, 0).flatten()]
