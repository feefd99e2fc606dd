"""Matching the teacher's last feature map, which says far more of an image than its logits do.

It suits a student whose features already resemble the teacher's, as a compressed model's do. That
is found by trying, so nothing needs to be known of where either model came from.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from secateur.data.feed import Split
from secateur.evaluation.inference import Predictor, positions
from secateur.model.graph import INPUT, Value, main_output
from secateur.model.module import Model

_IMAGES, _PIXELS = 128, 2**20  # the most that the two models are compared on
_MOST_ERROR = 0.7  # of the teacher's variance. Unrelated features miss by about all of it


@dataclass(frozen=True)
class Hint:
    scale: float
    """The term's weight, over the variance of the teacher's features."""
    axis: int
    columns: Tensor
    """Along `axis`, the teacher's channel for each of the student's."""

    def sum(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """The term, summed over the images."""
        theirs = theirs.index_select(self.axis, self.columns.to(theirs.device))
        return self.scale * len(ours) * (ours.float() - theirs.float()).square().mean()


def last_map(model: Model) -> Value | None:
    """What a classifier pools or flattens on the way to its head."""
    graph, value = model.graph, main_output(model.graph.output)
    while value.name != INPUT:
        shape = model.shapes[value].shape
        if sum(size > 1 for size in shape[1:]) > 1:
            return value
        sources = [ref for ref in graph.by_name[value.name].operands if graph.is_activation(ref)]
        if len(sources) != 1:
            break
        assert isinstance(sources[0], Value)
        value = sources[0]
    return None


def expose(model: Model) -> Model:
    """Make a private copy of a model return its logits and its last map."""
    model.graph = replace(model.graph, output=(main_output(model.graph.output), last_map(model)))
    return model


@torch.no_grad()
def find_hint(
    student: Model, teacher: Model, weight: float, split: Split, seed: int, device: torch.device
) -> Hint | None:
    card, models = student.card, (student, teacher)
    alike = all(getattr(card, f) == getattr(teacher.card, f) for f in ("input_size", "mean", "std"))
    if not (weight and alike and card.task == "classification" and all(map(last_map, models))):
        return None
    count = max(2, min(_IMAGES, _PIXELS // positions(card)))
    images = next(split.subset(count, seed).batches(count, device=device)).images
    ours, theirs = (expose(Predictor(model, device).model)(images)[1].float() for model in models)
    if ours.ndim != theirs.ndim or len(ours) != len(images):
        return None
    narrowed = [axis for axis in range(ours.ndim) if ours.shape[axis] != theirs.shape[axis]]
    if narrowed[1:] or 0 in narrowed:
        return None
    axis = narrowed[0] if narrowed else 1
    ours, theirs = (features.movedim(axis, 0).flatten(1) for features in (ours, theirs))
    columns = torch.cdist(ours, theirs).argmin(1) if narrowed else torch.arange(len(ours))
    variance = theirs[columns].var().item()
    if not (ours - theirs[columns]).square().mean() < _MOST_ERROR * variance:
        return None
    return Hint(weight / variance, axis, columns.cpu())
