"""The layouts of detectors' outputs, each read as candidate boxes with scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secateur.model.graph import leaves
from secateur.spec.detection import (
    LEAST_SCORE,
    MOST_BOXES,
    MOST_CANDIDATES,
    SUPPRESSION_IOU,
    UNDER_EVERY_CLASS,
)
from secateur.spec.models import Card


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
    decode: Callable[[list[Tensor], Card], Candidates | None]
    """From the model's outputs, flat. None where their shapes do not fit."""
    ranked: bool = False
    """Whether the graph may sort its candidates by score, so that their places mean nothing."""


def candidates(output: Any, card: Card) -> Candidates:
    """With no score for the outputs before the first real class, such as SSD's background."""
    assert card.detections is not None
    decoded = LAYOUTS[card.detections].decode(tensors_of(output), card)
    assert decoded is not None, "loading has checked the layout"
    boxes, scores = decoded
    real = torch.arange(scores.shape[2], device=scores.device) >= card.class_offset
    return Candidates(boxes, scores * real if card.class_offset else scores)


def detect(output: Any, card: Card) -> list[Found]:
    """The best candidates, less those that a better one of the same class covers."""
    from torchvision.ops import batched_nms  # here, because it takes seconds

    assert card.detections is not None
    overlap, found = SUPPRESSION_IOU.get(card.detections), []
    for boxes, by_class in zip(*(x.detach().cpu() for x in candidates(output, card)), strict=True):
        if card.detections in UNDER_EVERY_CLASS:
            count = by_class.shape[1]
            boxes, scores = boxes.repeat_interleave(count, 0), by_class.flatten()
            classes = torch.arange(len(scores)) % count
        else:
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


def _yolov5(outputs: list[Tensor], card: Card) -> Candidates | None:
    if (rows := outputs[0]).ndim != 3 or rows.shape[2] < 6:
        return None
    return Candidates(_corners(rows[..., :4]), rows[..., 4:5] * rows[..., 5:])


def _yolov8(outputs: list[Tensor], card: Card) -> Candidates | None:
    if outputs[0].ndim != 3 or outputs[0].shape[1] < 5:
        return None
    rows = outputs[0].transpose(1, 2)
    return Candidates(_corners(rows[..., :4]), rows[..., 4:])


def _xyxy(outputs: list[Tensor], card: Card) -> Candidates | None:
    if len(outputs) < 2 or any(x.ndim != 3 or not x.is_floating_point() for x in outputs[:2]):
        return None
    boxes, scores = outputs[:2]
    return Candidates(boxes, scores) if boxes.shape == (*scores.shape[:2], 4) else None


def _yolo_end2end(outputs: list[Tensor], card: Card) -> Candidates | None:
    if (rows := outputs[0]).ndim != 3 or rows.shape[2] != 6:
        return None
    classes = torch.arange(card.num_classes or 1, device=rows.device)
    return Candidates(rows[..., :4], rows[..., 4:5] * (rows[..., 5:].round() == classes))


def _queries(outputs: list[Tensor], card: Card) -> tuple[Tensor, Tensor] | None:
    """A DETR's boxes in input pixels, and its logits."""
    if (pair := _xyxy(outputs[1::-1], card)) is None:
        return None
    shares, logits = pair
    return _corners(shares) * shares.new_tensor(card.input_size[:0:-1] * 2), logits


def _detr(outputs: list[Tensor], card: Card) -> Candidates | None:
    if (queries := _queries(outputs, card)) is None or queries[1].shape[2] < 2:
        return None
    return Candidates(queries[0], queries[1].softmax(-1)[..., :-1])  # the last is "no object"


def _detr_sigmoid(outputs: list[Tensor], card: Card) -> Candidates | None:
    if (queries := _queries(outputs, card)) is None:
        return None
    return Candidates(queries[0], queries[1].sigmoid())


_SHARES = "and then centres and sizes (N, Q, 4) as shares"
LAYOUTS = {
    "yolov5": Layout("(N, A, 5 + C) of centre, size, objectness and classes", _yolov5),
    "yolov8": Layout("(N, 4 + C, A) of centre, size and classes", _yolov8),
    "yolo_end2end": Layout("(N, A, 6) of corners, score and class", _yolo_end2end, ranked=True),
    "xyxy": Layout("corners (N, A, 4) and then scores (N, A, C)", _xyxy),
    "detr": Layout(f"logits (N, Q, C + 1) {_SHARES}", _detr),
    "detr_sigmoid": Layout(f"logits (N, Q, C) {_SHARES}", _detr_sigmoid, ranked=True),
}
