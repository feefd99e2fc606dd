"""A hash that tells datasets apart, wherever their files lie."""

import hashlib
from collections.abc import Iterator
from math import ceil

import numpy as np
import torch

from secateur.data.dataset import Dataset
from secateur.data.layouts.pairs import ImagePairs
from secateur.data.samples import Files, Ints, Samples
from secateur.data.streams import Stream

_MOST_BYTES = 2**29  # of one split's files or stream. Of more, an even choice of samples is read
_STREAM_COST = 4  # its samples are decoded and transformed, so fewer are read
_BATCH = 32  # samples at a time, since an array may be a file that is larger than memory


def dataset_fingerprint(dataset: Dataset) -> str:
    """Of every split: all labels, arrays and texts, and every file's size and mostly its bytes."""
    digest = hashlib.sha256(repr(dataset.summary.classes).encode())
    for name, samples in sorted(dataset.splits.items()):
        digest.update(f"{name} {len(samples)}".encode())
        for part in _contents(samples):
            digest.update(part)
    return digest.hexdigest()[:32]


def _contents(samples: Samples) -> Iterator[bytes]:
    if isinstance(samples, Stream):
        places = np.arange(len(samples))
        size = sum(map(len, _streamed(samples, places[:1]))) * len(samples)
        yield from _streamed(samples, places[:: _stride(_STREAM_COST * size)])
    elif isinstance(samples, Files):
        paired = isinstance(samples, ImagePairs)
        yield from _encoded([samples.labels, None if paired else samples.targets])
        columns = samples.inputs, samples.masks, samples.targets if paired else None
        files = np.concatenate([column for column in columns if column is not None])
        sizes = np.array([samples.tree.size(file) for file in files.tolist()])
        yield sizes.tobytes()
        yield from map(samples.tree.read, files[:: _stride(sizes.sum())].tolist())
    else:
        arrays = samples.inputs, samples.labels, samples.targets, samples.masks
        yield from _encoded([*arrays, *samples.named.values()])


def _streamed(stream: Stream, places: Ints) -> Iterator[bytes]:
    batches = [(places[start : start + _BATCH], 0) for start in range(0, len(places), _BATCH)]
    for inputs, labels in stream.load(batches):
        for tensor in (*inputs.values(), labels):
            if tensor is not None:
                yield tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _stride(size: int) -> int:
    return max(1, ceil(size / _MOST_BYTES))


def _encoded(value: object) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype} {value.shape}".encode()
        for start in range(0, len(value), _BATCH):
            yield value[start : start + _BATCH].tobytes()
    elif isinstance(value, np.ndarray | list | tuple):
        for item in value:
            yield from _encoded(item)
    else:
        yield ascii(value).encode()
