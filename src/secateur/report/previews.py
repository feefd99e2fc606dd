"""Gathering what a page shows of a model, of a dataset, and of the difference a job made."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from secateur.context import Context
from secateur.cost.macs import node_macs
from secateur.data.dataset import Dataset
from secateur.data.image_shape import ImageShape, as_float
from secateur.data.pictures import SCENE, THUMBNAIL, color, overlay, picture
from secateur.data.texts import Texts
from secateur.evaluation.inference import Predictor
from secateur.evaluation.scoring import evaluation_of
from secateur.model.graph import Value, leaves
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.previews import (
    Layer,
    Previews,
    SampleText,
    Strip,
    Swatch,
)
from secateur.tasks import task_of
from secateur.tasks.base import Side

_STRIPS, _STRIP_LENGTH = 20, 10


def of_model(model: Model) -> Previews:
    return Previews(card=model.card, layers=_layers(model))


def of_dataset(dataset: Dataset) -> Previews:
    """A few images of each of the first classes, or of a segmenter's scenes under their masks."""
    samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    if isinstance(samples, Texts):
        samples = next(
            (x for x in dataset.splits.values() if isinstance(x, Texts) and x.labelled), samples
        )
        return Previews(texts=tuple(_sample_texts(samples, dataset.summary.classes)))
    if not samples.are_images or not len(samples):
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
                shown = [picture(image, THUMBNAIL) for image in as_float(images)]
            else:
                masks = torch.from_numpy(dataset.legend.labels)[masks.long()]
                shown = [
                    overlay(*pair, SCENE) for pair in zip(as_float(images), masks, strict=True)
                ]
            strips.append(Strip(name=name, pictures=tuple(shown)))
    legend = [Swatch(name=name, color=color(i)) for i, name in enumerate(names[:256])]
    return Previews(strips=tuple(strips), legend=tuple(legend) if dataset.legend else ())


def _sample_texts(samples: Texts, classes: Sequence[str]) -> Iterator[SampleText]:
    for index in range(len(samples))[:: max(1, len(samples) // _STRIP_LENGTH)][:_STRIP_LENGTH]:
        yield SampleText(text=samples.describe(index), label=samples.label(index, classes))


def with_samples(previews: Previews, made: Dataset | None) -> Previews:
    """Also some images of the dataset that a job made, if it made one."""
    return previews.model_copy(update={"strips": of_dataset(made).strips if made else ()})


def of_change(model: Model, context: Context) -> Previews:
    """`model` against the job's input. Both have been scored, so no pass is made again."""
    source = context.source
    previews = of_model(model).model_copy(update={"layers_before": _layers(source)})
    if context.feed is None:
        return previews
    split, span = context.feed.report, Span(context.reporter, "scoring", 1, 1)

    def side(each: Model) -> Side:
        evaluation = evaluation_of(each, split, context.device, span, source)
        return Side(evaluation, lambda batch: Predictor(each, context.device)(batch))

    return previews.model_copy(
        update=task_of(split.card).previews(side(source), side(model), split)
    )


def _layers(model: Model) -> tuple[Layer, ...]:
    owned, found = model.layers(), dict[str, Layer]()
    for call, macs in node_macs(model).items():
        node = model.graph.by_name[call]
        if (name := model.layer_of(node)) in owned:
            found[name] = Layer(
                name=name,
                kind=node.kind,
                width=next(leaves(model.shapes[Value(call)])).shape[
                    1 if node.kind in CONVOLUTIONS else -1
                ],
                params=sum(model.tensor(key).numel() for key in owned[name]),
                macs=macs + (found[name].macs if name in found else 0),
            )
    return tuple(found.values())


def _frame(shape: tuple[int, ...] | None) -> ImageShape:
    if shape is None:
        return ImageShape(3, THUMBNAIL, THUMBNAIL, crop=1.0)
    channels, height, width = shape
    scale = min(1.0, SCENE / max(height, width))
    return ImageShape(channels, max(1, round(scale * height)), max(1, round(scale * width)))
