"""Torch datasets and loaders: the user's own transforms and collation, read on demand."""

import pickle
import random
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from os import pread
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from secateur.data.image_shape import Floats, ImageShape
from secateur.data.samples import Array, Ints, Samples
from secateur.spec.errors import InvalidDatasetError

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_WORTH_WORKERS = 8  # batches; fewer are read before the workers would have started


class Loaded(NamedTuple):
    inputs: dict[str, Tensor]
    """By name, or by their place as a name."""
    labels: Tensor | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream(Samples):
    """`inputs` are positions in a map-style `dataset`, which gives a model's very inputs."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate
    workers: int = 0
    has_labels: bool = False
    normalized: bool = True

    @property
    def labelled(self) -> bool:
        return self.has_labels

    def load(self, batches: Sequence[tuple[Ints, int]]) -> Iterator[Loaded]:
        """Each batch of samples, with the seed that its random transforms start from."""
        workers = self.workers if len(batches) >= _WORTH_WORKERS else 0
        reader: Any = _Reader(self, batches)
        # A generator of its own, or starting the loader would draw from the global one.
        yield from DataLoader(
            reader, None, num_workers=workers, collate_fn=_as_is, generator=torch.Generator()
        )

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, None]:
        inputs = max(next(self.load([(indices, 0)])).inputs.values(), key=Tensor.dim)
        return (frame.fit_batch(inputs.float()) if frame else inputs), None

    def mask(self, index: int) -> tuple[str, Array]:
        raise NotImplementedError("a stream's masks are its labels, as they are")


def open_stream(source: Any, name: str, most_bytes: int) -> Stream:
    """A dataset or a loader. One that can only be iterated is spooled to disk first."""
    loader = source if isinstance(source, DataLoader) else None
    dataset = loader.dataset if loader is not None else source
    batched = loader is not None and loader.batch_sampler is not None
    with _explained(f"the {name} data"):
        if (
            isinstance(dataset, IterableDataset)
            or not isinstance(dataset, Sized)
            or (loader is not None and not batched)
        ):
            spool = _Spool(
                source if loader is not None else (default_collate([x]) for x in source), most_bytes
            )
            return Stream(inputs=np.arange(len(spool)), dataset=spool, collate=_pad_and_stack)
        if loader is None:
            return Stream(inputs=np.arange(len(dataset)), dataset=dataset)
        subset = isinstance(loader.sampler, SubsetRandomSampler | Sequence)
        return Stream(
            inputs=np.sort(list(loader.sampler)) if subset else np.arange(len(dataset)),
            dataset=dataset,
            collate=loader.collate_fn,
            workers=loader.num_workers,
        )


def unpack(batch: Any) -> Loaded:
    """From `inputs`, `(inputs, labels)`, `(input, input, labels)`, or a dict with `labels`."""
    labels = None
    if isinstance(batch, tuple | list) and batch:
        *parts, labels = batch if len(batch) > 1 else (*batch, None)
        batch = parts[0] if len(parts) == 1 else parts
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        labels = batch[key] if key else labels
        # Such a dict often carries file names too.
        inputs = {str(name): x for name, x in batch.items() if name != key and torch.is_tensor(x)}
    else:
        inputs = {
            str(n): x for n, x in enumerate(batch if isinstance(batch, tuple | list) else [batch])
        }
    if isinstance(labels, list) and labels and all(map(torch.is_tensor, labels)):
        labels = torch.stack(labels, 1)  # how torch collates a list of numbers
    held: list[Any] = [*inputs.values(), *[labels] * (labels is not None)]
    if not inputs or not all(
        torch.is_tensor(x) and x.shape[:1] == held[0].shape[:1] != () for x in held
    ):
        found = ", ".join(
            str(tuple(x.shape)) if torch.is_tensor(x) else type(x).__name__ for x in held
        )
        raise ValueError(f"a batch holds {found or 'no tensor'}")
    return Loaded(inputs, labels)


@dataclass(frozen=True)
class _Reader:
    """A map-style dataset of whole batches."""

    stream: Stream
    batches: Sequence[tuple[Ints, int]]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Loaded:
        (indices, seed), stream = self.batches[number], self.stream
        positions = stream.inputs[indices].tolist()
        with _seeded(seed), _explained(f"the batch from sample {positions[0]} on"):
            return unpack(stream.collate([stream.dataset[position] for position in positions]))


class _Spool:
    """The samples of one pass, in a temporary file."""

    def __init__(self, batches: Iterable[Any], most_bytes: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = [0]
        for inputs, labels in map(unpack, batches):
            for row in range(len(next(iter(inputs.values())))):
                sample = {name: x[row].numpy(force=True) for name, x in inputs.items()}
                label = {} if labels is None else {_LABEL_KEYS[0]: labels[row].numpy(force=True)}
                pickle.dump(sample | label, self._file)
                self._ends.append(self._file.tell())
            if self._ends[-1] > most_bytes:
                raise InvalidDatasetError(
                    f"the stream goes on past {most_bytes:,} bytes (SECATEUR_MAX_DATASET_BYTES); "
                    "give a finite part of it, or a dataset with __getitem__ and __len__"
                )
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, Array]:
        start, end = self._ends[index : index + 2]
        return pickle.loads(pread(self._file.fileno(), end - start, start))  # our own file


def _pad_and_stack(samples: list[dict[str, Array]]) -> dict[str, Tensor]:
    """Texts that were padded batch by batch differ in length."""
    columns = {name: [torch.tensor(sample[name]) for sample in samples] for name in samples[0]}
    return {
        name: pad_sequence(rows, True) if rows[0].ndim == 1 else torch.stack(rows)
        for name, rows in columns.items()
    }


def _as_is(batch: Any) -> Any:
    return batch


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the three generators that transforms draw from, and restore them afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except InvalidDatasetError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InvalidDatasetError(
            f"{what} cannot be read ({type(error).__name__}: {error!s:.200}); a sample must be "
            "tensors of one size, as (inputs, label), or as a dict of inputs with its `labels`. "
            "For images, end the transform with a resize and ToTensor"
        ) from error
