"""What a report shows of a detector: the classes that suffered, and boxes before and after."""

from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from secateur.data.pictures import SCENE, color, picture, pixels
from secateur.data.split import Split
from secateur.spec.detection import CONFIDENT
from secateur.spec.models import Card
from secateur.spec.previews import ClassChange, Overlay, Swatch
from secateur.tasks.base import Side, changed_samples
from secateur.tasks.class_scores import worst_first
from secateur.tasks.confusion import class_name
from secateur.tasks.detection.layouts import detect
from secateur.tasks.detection.precision import AveragePrecision
from secateur.tasks.metric import Metric

_SHOWN_SCENES = 4

Boxes = list[tuple[list[float], int, str]]
"""Each one's corners, its class, and what is written after the class's name."""


def class_changes(before: Metric, after: Metric) -> tuple[ClassChange, ...]:
    assert isinstance(before, AveragePrecision) and isinstance(after, AveragePrecision)
    pairs = zip(before.per_class(), after.per_class(), strict=True)
    return worst_first(
        [ClassChange(name=a.name, support=a.support, before=a.ap, after=b.ap) for a, b in pairs]
    )


def scenes(before: Side, after: Side, split: Split) -> dict[str, Any]:
    """The images whose outputs moved most, with the labels and each model's confident boxes."""
    chosen = changed_samples(before, after, _SHOWN_SCENES)
    batch = split.take(chosen if len(chosen) else torch.arange(min(len(split), _SHOWN_SCENES)))
    card = split.card
    was, now = (_confident(side.predict(batch), card) for side in (before, after))
    labels = [] if batch.labels is None else [_labelled(rows) for rows in batch.labels]
    overlays = tuple(
        Overlay(
            picture=picture(image, SCENE),
            label=_draw(image, labels[row], card) if labels else None,
            before=_draw(image, was[row], card),
            after=_draw(image, now[row], card),
        )
        for row, image in enumerate(pixels(batch.main_input, card))
    )
    seen = sorted({kind for boxes in (*labels, *was, *now) for _, kind, _ in boxes})
    legend = tuple(Swatch(name=class_name(card, kind), color=color(kind)) for kind in seen)
    return {"overlays": overlays, "legend": legend}


def _confident(output: Any, card: Card) -> list[Boxes]:
    return [
        [
            (box, kind, f" {score:.2f}")
            for box, score, kind in zip(*(each.tolist() for each in found), strict=True)
            if score >= CONFIDENT
        ]
        for found in detect(output, card)
    ]


def _labelled(rows: Tensor) -> Boxes:
    return [(box, int(kind), "") for *box, kind, crowd in rows.tolist() if kind >= 0 and not crowd]


def _draw(image: Tensor, boxes: Boxes, card: Card) -> str:
    """Drawn at the size that is shown, so that lines and words stay sharp."""
    scale = SCENE / max(image.shape[1:])
    rgb = image[:3].expand(3, -1, -1).clamp(0, 1).mul(255).byte().permute(1, 2, 0)
    size = max(1, round(scale * image.shape[2])), max(1, round(scale * image.shape[1]))
    canvas = Image.fromarray(rgb.numpy()).resize(size)
    pen = ImageDraw.Draw(canvas)
    for corners, kind, suffix in reversed(boxes):  # the best on top
        left, top, right, bottom = (min(max(scale * each, 0), SCENE) for each in corners)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color(kind), width=2)
        text, place = class_name(card, kind) + suffix, (left + 2, top)
        pen.rectangle(pen.textbbox(place, text), fill=color(kind))
        pen.text(place, text, fill="black")
    drawn = torch.frombuffer(bytearray(canvas.tobytes()), dtype=torch.uint8)
    return picture(drawn.view(*size[::-1], 3).permute(2, 0, 1) / 255, SCENE)
