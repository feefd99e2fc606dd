"""What a dataset reports about itself."""

import numpy as np
import torch

from secateur.data.dataset import Contents, Remarks
from secateur.data.image_shape import ImageShape, as_float
from secateur.data.samples import Samples
from secateur.data.texts import Texts
from secateur.spec.datasets import DatasetSummary

NO_LABELS = "There are no labels: the data can serve pruning and distillation only."

# Statistics come from a sample, so that they take the same time for a dataset of any size.
_SAMPLE = 1024
_SAMPLE_PIXELS = 2**23
_MAX_SIDE = 256
_MAX_LISTED = 100


def summarize(contents: Contents, layout: str, remarks: Remarks) -> DatasetSummary:
    splits = contents.splits
    shapes = {samples.shape for samples in splits.values()}
    mean, std = _statistics(next(iter(splits.values())))
    notes = list(dict.fromkeys(remarks.notes))
    if remarks.unreadable:
        notes.append(f"Skipped {len(remarks.unreadable)} unreadable: {remarks.unreadable[0]}.")
    task = contents.task or (
        "segmentation" if contents.legend else "classification" if contents.classes else None
    )
    if task is None:
        notes.append(NO_LABELS)
    return DatasetSummary(
        task=task,
        classes=contents.classes,
        splits={name: len(samples) for name, samples in splits.items()},
        layout=layout,
        shape=shapes.pop() if len(shapes) == 1 else None,
        class_counts={
            name: tuple(
                samples.class_counts(np.arange(len(samples)), len(contents.classes)).tolist()
            )
            for name, samples in splits.items()
            if samples.labels is not None or samples.pixels is not None
        },
        mean=mean,
        std=std,
        skipped=dict(remarks.skipped),
        unreadable=tuple(remarks.unreadable[:_MAX_LISTED]),
        unsplit=contents.unsplit,
        notes=tuple(notes),
    )


def _statistics(samples: Samples) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation of each channel; for plain vectors, of all values."""
    if isinstance(samples, Texts):
        return (), ()
    frame, count = None, _SAMPLE
    if samples.are_images:
        channels, *sides = samples.shape or (3, _MAX_SIDE, _MAX_SIDE)
        height, width = (min(side, _MAX_SIDE) for side in sides)
        frame = ImageShape(channels, height, width)
        count = min(count, _SAMPLE_PIXELS // (height * width))
    chosen = np.sort(np.random.default_rng(0).permutation(len(samples))[:count])
    total = torch.zeros(())
    for part in np.array_split(chosen, -(-len(chosen) // 32)):
        values = as_float(samples.read(part, frame)[0]).double()
        values = values.view(1, -1) if values.ndim == 2 else values.transpose(0, 1).flatten(1)
        total = total + len(part) * torch.stack([values.mean(dim=1), values.square().mean(dim=1)])
    mean, square = total / len(chosen)
    std = (square - mean.square()).clamp(min=0).sqrt()
    return tuple(mean.round(decimals=6).tolist()), tuple(std.round(decimals=6).tolist())
