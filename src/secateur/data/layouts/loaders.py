"""Torch datasets and loaders, by split. What their labels are is read from the first samples."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from secateur.data.dataset import Contents
from secateur.data.partition import ORDER, split_named
from secateur.data.samples import Samples
from secateur.data.streams import Loaded, Stream, open_stream
from secateur.settings import Settings
from secateur.spec.class_names import numbered
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_LOOKED_AT, _BATCH = 64, 16


def are_loaders(given: object) -> bool:
    """Whether it is a torch dataset or loader, or a dict of them by split."""
    if isinstance(given, Mapping):
        return any(split_named(str(key)) and _is_source(value) for key, value in given.items())
    return isinstance(given, DataLoader | TorchDataset)


def from_loaders(given: Any, options: DatasetOptions, settings: Settings) -> Contents:
    streams: dict[str, Stream] = {}
    labels: list[Tensor] = []
    for key, source in (given if isinstance(given, Mapping) else {"train": given}).items():
        split = split_named(str(key))
        if split is None or split in streams or not _is_source(source):
            raise InvalidDatasetError(
                f"{key!r} is a {type(source).__name__}; give one torch Dataset or DataLoader for "
                "each of train, val and test"
            )
        stream = open_stream(source, split, settings.max_dataset_bytes)
        if not len(stream):
            raise InvalidDatasetError(f"the {split} data has no samples; leave it out")
        seen = _look(stream)
        own = (
            []
            if options.layout == "unlabelled"
            else [b.labels for b in seen if b.labels is not None]
        )
        shape = tuple(max(seen[0].inputs.values(), key=Tensor.dim).shape[1:])
        streams[split] = replace(stream, shape=shape, has_labels=bool(own))
        labels += own
    splits: dict[str, Samples] = {split: streams[split] for split in ORDER if split in streams}
    if not labels:
        return Contents(splits)
    task = _kind(labels)
    count = {
        "multilabel": labels[0][0].numel(),
        "classification": max(int(x.max()) for x in labels) + 1,
    }
    classes = options.classes or getattr(next(iter(streams.values())).dataset, "classes", None)
    return Contents(splits, tuple(map(str, classes or numbered(count.get(task, 0)))), task=task)


def _is_source(value: object) -> bool:
    """A map-style dataset need not inherit from torch's, as Hugging Face's do not."""
    indexed = hasattr(value, "__getitem__") and not isinstance(
        value, str | Mapping | Tensor | np.ndarray
    )
    return indexed or isinstance(value, DataLoader | TorchDataset)


def _look(stream: Stream) -> list[Loaded]:
    """Some batches from all over the data, which may be sorted by class."""
    spread = np.unique(np.linspace(0, len(stream) - 1, _LOOKED_AT).astype(np.int64))
    return list(
        stream.load([(part, 0) for part in np.array_split(spread, -(-len(spread) // _BATCH))])
    )


def _kind(labels: list[Tensor]) -> str:
    values, shape = torch.cat([x.flatten() for x in labels]), labels[0].shape[1:]
    flags = bool(((values == 0) | (values == 1)).all())
    discrete = flags or not values.is_floating_point()
    if sum(side > 1 for side in shape) > 1:
        return "segmentation" if discrete else "image"
    if shape.numel() > 1:
        return "multilabel" if flags else "regression"
    return "classification" if discrete and values.min() >= 0 else "regression"
