"""The detection task, whose divergence weighs what the reference finds and not its empty cells.

Candidates are compared one to one, before suppression. Scores count by their binary KL divergence
times the score itself, much as in the focal loss (Lin et al.), and a box's error counts in units of
its own size, times its squared confidence. Where a graph ranks its candidates, they are first
paired by the Hungarian method, as in DETR's loss (Carion et al.).
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.boxes import pad_labels
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.detection import CONFIDENT, MOST_BOXES
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.tasks.base import Side, Task
from secateur.tasks.detection.layouts import LAYOUTS, Candidates, candidates, detect
from secateur.tasks.detection.precision import AveragePrecision, AveragePrecision50
from secateur.tasks.detection.previews import class_changes, scenes
from secateur.tasks.metric import Metric

BOX_WEIGHT = 5.0
"""So that edges off by a tenth of the box cost about what a logit off by one does."""
DROP_PER_DIVERGENCE = 0.1
"""A rough rate, not a fitted one. Searches confirm a drop by AP itself."""

_EPSILON = 1e-6
_LEAST_SIDE = 4.0  # pixels


class Detection(Task):
    batch_size = 8

    @classmethod
    def fits(cls, model: Model) -> bool:
        """`recognition` gives a card its layout, once it has checked that."""
        return model.card.detections is not None

    def count_classes(self, model: Model) -> int:
        return candidates(model.shapes[model.graph.output], self.card).scores.shape[2]

    def metric(self) -> Metric:
        return AveragePrecision(self.card)

    def other_metrics(self) -> list[Metric]:
        return [AveragePrecision50(self.card)]

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        ours, theirs = candidates(output, self.card), candidates(reference, self.card)
        if LAYOUTS[self.card.detections or ""].ranked:
            ours = _paired(ours, theirs, max(self.card.input_size))
        p, q = (each.scores.clamp(_EPSILON, 1 - _EPSILON) for each in (theirs, ours))
        kl = p * (p.log() - q.log()) + (1 - p) * ((-p).log1p() - (-q).log1p())
        scores = (kl * p.maximum(q).detach()).sum((1, 2))  # `q` brings in false alarms
        weights, sides, total = _box_weights(theirs)
        # log1p bounds the pull of a box that has moved to another object.
        errors = ((ours.boxes - theirs.boxes) / sides).square().log1p()
        return (scores + BOX_WEIGHT * (weights * errors).sum((1, 2))) / total

    def expected_drop(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        divergence = self.divergence(output, reference, batch)
        return (DROP_PER_DIVERGENCE * divergence).nan_to_num(nan=torch.inf)

    def reads_alike(self, variables: Mapping[str, Any], output: Any) -> bool:
        ((_, scores, classes),) = detect(output, self.card)
        labels = [int(label) for label, *_ in variables["detections"]]
        return labels[:1] == classes[scores >= CONFIDENT][:1].tolist()

    def fisher_probe(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        ours = candidates(output, self.card)
        fixed = Candidates(ours.boxes.detach(), ours.scores.detach())
        weights, sides, total = _box_weights(fixed)
        curvatures = (2 * BOX_WEIGHT * weights / sides.square(), 1 / (1 - fixed.scores + _EPSILON))
        probe = torch.zeros((), device=generator.device, requires_grad=True)
        for values, curvature in zip(ours, curvatures, strict=True):
            noise = torch.randn(values.shape, generator=generator, device=values.device)
            probe = probe + (values * noise * (curvature / total[:, None, None]).sqrt()).sum()
        return probe

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        rows = [
            torch.column_stack([boxes, classes, torch.zeros_like(scores)])[scores >= CONFIDENT]
            for boxes, scores, classes in detect(output, self.card)
        ]
        return pad_labels(rows, MOST_BOXES)

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        fields = "detections", "input_size", "num_classes"
        if any(getattr(teacher, name) != getattr(self.card, name) for name in fields):
            raise MismatchError(
                "teacher: a detector learns candidate by candidate, so its teacher needs the same "
                "layout, input size and classes; use the model that it was compressed from"
            )
        return lambda output: output

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        changes = class_changes(before.evaluation.metrics["ap"], after.evaluation.metrics["ap"])
        return {"class_score": "AP", "classes": changes, **scenes(before, after, split)}


def _paired(ours: Candidates, theirs: Candidates, side: int) -> Candidates:
    """Ours, each in the place of the reference's candidate that it is most like."""
    with torch.no_grad():
        confidence = theirs.scores.amax(2, keepdim=True)
        moved = torch.cdist(theirs.boxes.float(), ours.boxes.float(), p=1) / side
        costs = torch.cdist(theirs.scores.float(), ours.scores.float(), p=1)
        costs = (costs + BOX_WEIGHT * confidence * moved).nan_to_num(0, 0, 0).cpu()  # (N, A, A)
    places = torch.stack([torch.from_numpy(linear_sum_assignment(cost)[1]) for cost in costs])
    return Candidates(*(x.take_along_dim(places[..., None].to(x.device), 1) for x in ours))


def _box_weights(reference: Candidates) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's weight (N, A, 1) and its sides (N, A, 4), and each image's total weight."""
    weights = reference.scores.amax(2, keepdim=True).square()
    sides = (reference.boxes[..., 2:] - reference.boxes[..., :2]).clamp(min=_LEAST_SIDE)
    return weights, sides.repeat(1, 1, 2), weights.sum((1, 2)).clamp(min=1)
