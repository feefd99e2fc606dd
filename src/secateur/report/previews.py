"""Gathering what a page shows of a model, of a dataset, and of the difference a job made."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from secateur.context import Context
from secateur.cost.macs import node_macs
from secateur.data.dataset import Dataset
from secateur.data.feed import Batch, Split
from secateur.data.frame import Frame, as_float, convert
from secateur.data.pictures import color, overlay, picture
from secateur.evaluation.inference import Predictor, resized
from secateur.evaluation.measures import Evaluation, mark
from secateur.model.graph import Value
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.models import Card
from secateur.spec.previews import (
    ChangedAnswer,
    ClassChange,
    Layer,
    Overlay,
    Previews,
    Strip,
    Swatch,
)

_CLASSES, _CHANGES, _OVERLAYS = 12, 16, 3
_STRIPS, _STRIP_LENGTH = 20, 10
_THUMBNAIL, _SCENE = 128, 320  # pixels across


def of_model(model: Model) -> Previews:
    return Previews(card=model.card, layers=_layers(model))


def of_dataset(dataset: Dataset) -> Previews:
    """A few images of each of the first classes, or of a segmenter's scenes under their masks."""
    samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    if not samples.are_images:
        return Previews()
    frame, names = _frame(samples.shape), dataset.summary.classes
    groups: dict[str | None, np.ndarray] = {None: np.arange(len(samples))}
    if samples.labels is not None:
        groups = {n: np.flatnonzero(samples.labels == i) for i, n in enumerate(names[:_STRIPS])}
    strips = []
    for name, members in groups.items():
        if len(members):
            spread = members[:: max(1, len(members) // _STRIP_LENGTH)][:_STRIP_LENGTH]
            images, masks = samples.read(spread, frame)
            if masks is None or dataset.legend is None:
                shown = [picture(image, _THUMBNAIL) for image in as_float(images)]
            else:
                masks = torch.from_numpy(dataset.legend.labels)[masks.long()]
                shown = [
                    overlay(*pair, _SCENE) for pair in zip(as_float(images), masks, strict=True)
                ]
            strips.append(Strip(name=name, pictures=tuple(shown)))
    legend = [Swatch(name=name, color=color(i)) for i, name in enumerate(names[:256])]
    return Previews(strips=tuple(strips), legend=tuple(legend) if dataset.legend else ())


def with_samples(previews: Previews, made: Dataset | None) -> Previews:
    """Also some images of the dataset that a job made, if it made one."""
    return previews.model_copy(update={"strips": of_dataset(made).strips if made else ()})


def of_change(model: Model, context: Context) -> Previews:
    """`model` against the job's input. Both have been scored, so no pass is made again."""
    source = context.source
    previews = of_model(model).model_copy(update={"layers_before": _layers(source)})
    if context.feed is None or source.card.task is None:
        return previews
    split, span = context.feed.report, Span(context.reporter, "scoring", 1, 1)
    before, after = (mark(each, split, context.device, span) for each in (source, model))
    found: dict[str, object] = {"classes": _class_changes(before, after, split.card)}
    if split.samples.are_images and len(split.card.input_size) == 3:
        if source.card.task == "classification":
            found["changes"] = tuple(_changed_answers(split, before.answers, after.answers))
        else:
            unlike = (before.answers != after.answers).view(len(split), -1).sum(1)
            scenes = _batch(split, unlike.argsort(descending=True, stable=True)[:_OVERLAYS])
            found |= _overlays(scenes, source, model, context.device)
    return previews.model_copy(update=found)


def _layers(model: Model) -> tuple[Layer, ...]:
    owned, found = model.layers(), dict[str, Layer]()
    for call, macs in node_macs(model).items():
        node = model.graph.by_name[call]
        if (name := model.layer_of(node)) in owned:
            found[name] = Layer(
                name=name,
                kind=node.kind,
                width=model.shapes[Value(call)].shape[1 if node.kind in CONVOLUTIONS else -1],
                params=sum(model.tensor(key).numel() for key in owned[name]),
                macs=macs + (found[name].macs if name in found else 0),
            )
    return tuple(found.values())


def _frame(shape: tuple[int, ...] | None) -> Frame:
    if shape is None:
        return Frame(3, _THUMBNAIL, _THUMBNAIL, crop=1.0)
    channels, height, width = shape
    scale = min(1.0, _SCENE / max(height, width))
    return Frame(channels, max(1, round(scale * height)), max(1, round(scale * width)))


def _name(card: Card, output: int) -> str:
    if output < card.class_offset:
        return "background"
    return card.classes[output - card.class_offset] if card.classes else str(output)


def _class_changes(before: Evaluation, after: Evaluation, card: Card) -> tuple[ClassChange, ...]:
    names = {index: _name(card, index) for index in before.tally.occurring()}
    score = "iou" if card.task == "segmentation" else "recall"
    changes = [
        ClassChange(
            name=was.name,
            support=was.support,
            before=getattr(was, score),
            after=getattr(now, score),
        )
        for was, now in zip(*(m.tally.per_class(names) for m in (before, after)), strict=True)
        if was.support
    ]
    return tuple(sorted(changes, key=lambda c: (c.after - c.before, c.after))[:_CLASSES])


def _batch(split: Split, positions: Tensor) -> Batch:
    chosen = replace(split, indices=split.indices[positions.numpy()])
    return next(chosen.batches(len(positions)))


def _pixels(images: Tensor, card: Card) -> Tensor:
    return convert(images, card, card.model_copy(update={"mean": None, "std": None}))


def _changed_answers(split: Split, before: Tensor, after: Tensor) -> Iterator[ChangedAnswer]:
    """A random few, and so as many made right and made wrong as is their share."""
    changed = (before != after).nonzero().flatten()
    order = torch.randperm(len(changed), generator=torch.Generator().manual_seed(0))
    if not len(chosen := changed[order[:_CHANGES]]):
        return
    (images, labels), card = _batch(split, chosen), split.card
    for row, image in enumerate(_pixels(images, card)):
        yield ChangedAnswer(
            picture=picture(image, _THUMBNAIL),
            label=None if labels is None else _name(card, int(labels[row])),
            before=_name(card, int(before[chosen[row]])),
            after=_name(card, int(after[chosen[row]])),
        )


def _overlays(
    scenes: Batch, source: Model, model: Model, device: torch.device
) -> dict[str, object]:
    images, labels = scenes
    before, after = (
        resized(Predictor(each, device)(images.to(device)), images.shape[2:]).argmax(1).cpu()
        for each in (source, model)
    )
    overlays = tuple(
        Overlay(
            picture=picture(image, _SCENE),
            label=None if labels is None else overlay(image, labels[row], _SCENE),
            before=overlay(image, before[row], _SCENE),
            after=overlay(image, after[row], _SCENE),
        )
        for row, image in enumerate(_pixels(images, source.card))
    )
    seen = torch.cat([m for m in (labels, before, after) if m is not None]).unique().tolist()
    legend = tuple(Swatch(name=_name(source.card, i), color=color(i)) for i in seen if i >= 0)
    return {"overlays": overlays, "legend": legend}
