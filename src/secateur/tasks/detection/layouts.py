"""The layouts of detectors' outputs, each read as candidate boxes with scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secateur.model.graph import leaves
from secateur.spec.detection import LEAST_SCORE, MOST_BOXES, MOST_CANDIDATES, SUPPRESSION_IOU
from secateur.spec.models import Card

Sides = tuple[int, ...]
"""The height and the width of the model's input."""


class Candidates(NamedTuple):
    """All that a detector proposes, before suppression."""

    boxes: Tensor
    """(N, A, 4): left, top, right and bottom, in input pixels."""
    scores: Tensor
    """(N, A, C), from 0 to 1."""


class Found(NamedTuple):
    """One image's detections, the best first."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor


@dataclass(frozen=True)
class Layout:
    expects: str
    decode: Callable[[list[Tensor], Sides], Candidates | None]
    """From the model's outputs, flat. None where their shapes do not fit."""


def candidates(output: Any, card: Card) -> Candidates:
    """With no score for the outputs before the first real class, such as SSD's background."""
    assert card.detections is not None
    decoded = LAYOUTS[card.detections].decode(tensors_of(output), card.input_size[1:])
    assert decoded is not None, "loading has checked the layout"
    boxes, scores = decoded
    real = torch.arange(scores.shape[2], device=scores.device) >= card.class_offset
    return Candidates(boxes, scores * real if card.class_offset else scores)


def detect(output: Any, card: Card) -> list[Found]:
    """Each candidate under its best class, less those that a better one of that class covers."""
    from torchvision.ops import batched_nms  # here, because it takes seconds

    assert card.detections is not None
    overlap, found = SUPPRESSION_IOU[card.detections], []
    for boxes, by_class in zip(*(x.detach().cpu() for x in candidates(output, card)), strict=True):
        scores, classes = by_class.max(1)
        usable = ((scores >= LEAST_SCORE) & boxes.isfinite().all(1)).nonzero()[:, 0]
        kept = usable[scores[usable].argsort(descending=True, stable=True)][:MOST_CANDIDATES]
        if overlap is not None:
            kept = kept[batched_nms(boxes[kept], scores[kept], classes[kept], overlap)]
        found.append(Found(*(x[kept[:MOST_BOXES]] for x in (boxes, scores, classes))))
    return found


def tensors_of(output: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]


def _corners(boxes: Tensor) -> Tensor:
    """From the centre, the width and the height."""
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _yolov5(outputs: list[Tensor], sides: Sides) -> Candidates | None:
    if (rows := outputs[0]).ndim != 3 or rows.shape[2] < 6:
        return None
    return Candidates(_corners(rows[..., :4]), rows[..., 4:5] * rows[..., 5:])


def _yolov8(outputs: list[Tensor], sides: Sides) -> Candidates | None:
    if outputs[0].ndim != 3 or outputs[0].shape[1] < 5:
        return None
    rows = outputs[0].transpose(1, 2)
    return Candidates(_corners(rows[..., :4]), rows[..., 4:])


def _xyxy(outputs: list[Tensor], sides: Sides) -> Candidates | None:
    if len(outputs) < 2 or any(x.ndim != 3 or not x.is_floating_point() for x in outputs[:2]):
        return None
    boxes, scores = outputs[:2]
    return Candidates(boxes, scores) if boxes.shape == (*scores.shape[:2], 4) else None


def _detr(outputs: list[Tensor], sides: Sides) -> Candidates | None:
    if (pair := _xyxy(outputs[1::-1], sides)) is None or pair.scores.shape[2] < 2:
        return None
    shares, logits = pair
    boxes = _corners(shares) * shares.new_tensor(sides[::-1] * 2)
    return Candidates(boxes, logits.softmax(-1)[..., :-1])  # the last is "no object"


LAYOUTS = {
    "yolov5": Layout("(N, A, 5 + C) of centre, size, objectness and classes", _yolov5),
    "yolov8": Layout("(N, 4 + C, A) of centre, size and classes", _yolov8),
    "xyxy": Layout("corners (N, A, 4) and then scores (N, A, C)", _xyxy),
    "detr": Layout("logits (N, Q, C + 1) and then centres and sizes (N, Q, 4) as shares", _detr),
}
