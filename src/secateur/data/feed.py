"""A dataset bound to a model: the roles of its splits, and batches that the model can take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.augment import AugmentationPolicy
from secateur.data.batch import Batch
from secateur.data.classes import match
from secateur.data.dataset import IGNORE, Dataset, Legend
from secateur.data.distortions import Distortion, Draw
from secateur.data.frame import (
    Floats,
    Frame,
    as_float,
    check_channels,
    check_reshape,
    convert,
    normalize,
)
from secateur.data.named_inputs import match_arrays, takes_images
from secateur.data.samples import Array, Ints, Samples
from secateur.data.splits import hold_out, split_named
from secateur.data.threads import read_ahead
from secateur.spec.base import suggest
from secateur.spec.datasets import Augmentation
from secateur.spec.distortions import Augment
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.models import Card, Task

__all__ = ["IGNORE", "Feed", "Split", "convert"]

# A pretrained model loses these images from its training, so they are few.
HOLDOUT_SHARE = 0.04
HOLDOUT_RANGE = 32, 1000


Loaded = tuple[Ints, Tensor, Tensor | None, Floats]
"""The samples' indices, their main inputs and labels as stored, and their random draws."""


@dataclass(frozen=True, eq=False)
class Split:
    """Some of a dataset's samples, as one model takes them."""

    name: str
    samples: Samples
    indices: Ints
    card: Card
    frame: Frame | None
    outputs: Tensor | None
    """The model's output for each class of the dataset. None where there are no labels to use."""
    legend: Legend | None
    arrays: Mapping[int, Array] = field(default_factory=dict)
    """By their place, the inputs that are not read as images."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labelled(self) -> bool:
        return self.outputs is not None

    @property
    def has_images(self) -> bool:
        """Whether the model's main input is an image."""
        return self.samples.are_images and len(self.card.input_size) == 3

    def subset(self, count: int, seed: int) -> Self:
        """At most `count` samples, drawn at random."""
        if count >= len(self):
            return self
        chosen = np.random.default_rng(seed).permutation(self.indices)[:count]
        return replace(self, indices=np.sort(chosen))

    def class_counts(self) -> Tensor:
        """The samples, or for masks the pixels, that belong to each output of the model."""
        assert self.outputs is not None and self.card.num_classes is not None
        counts = torch.zeros(self.card.num_classes, dtype=torch.long)
        found = torch.from_numpy(self.samples.class_counts(self.indices, len(self.outputs)))
        return counts.index_add_(0, self.outputs, found)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        augment: Augment = False,
        start: int = 0,
        shard: tuple[int, int] = (0, 1),
        device: torch.device | str = "cpu",
    ) -> Iterator[Batch]:
        """One pass, shuffled if there is a seed.

        Batch i is a pure function of (seed, i), so `start=i` resumes a pass exactly. With
        `shard=(rank, world)` the ranks' slices, some perhaps empty, join to make that same batch.
        """
        rank, world = shard
        policy = self._policy(augment)
        order = self.indices
        if seed is not None:
            order = np.random.default_rng(seed).permutation(order)

        def load(number: int) -> Loaded:
            indices = order[number * batch_size : (number + 1) * batch_size]
            draws = np.random.default_rng([seed or 0, number, 1]).random(
                (len(indices), AugmentationPolicy.DRAWS)
            )
            return self._load(indices[rank::world], draws[rank::world], policy)

        numbers = range(start, -(-len(order) // batch_size))
        loads = read_ahead(load, numbers, self.samples.loader_workers(self.frame))
        for number, loaded in enumerate(loads, start):
            images, labels = self._finish(loaded, policy, device)
            if isinstance(augment, Distortion):
                random = np.random.default_rng([seed or 0, number, 2])
                draw = Draw.new(augment, random, batch_size, mirror=self.mirrorable)
                images = draw[rank::world](images)
            yield self._assemble(images, labels, loaded[0])

    def take(self, positions: Tensor) -> Batch:
        """One plain batch of the samples at these positions."""
        return next(replace(self, indices=self.indices[positions.numpy()]).batches(len(positions)))

    @cached_property
    def mirrorable(self) -> bool:
        """Whether an image keeps its class in a mirror."""
        return AugmentationPolicy.choose(Augmentation(), self.samples, self.card).flip

    @cached_property
    def _lookup(self) -> Tensor:
        """The model's output for each label, or for each value of a mask."""
        assert self.outputs is not None
        if self.legend is None:
            return self.outputs
        labels = torch.from_numpy(self.legend.labels)
        return torch.where(labels == IGNORE, IGNORE, self.outputs[labels.clamp(min=0)])

    def _policy(self, augment: Augment) -> AugmentationPolicy | None:
        if isinstance(augment, Distortion):
            return None
        if augment is False or not self.has_images:
            return None
        wanted = Augmentation() if augment is True else augment
        return AugmentationPolicy.choose(wanted, self.samples, self.card)

    def _load(self, indices: Ints, draws: Floats, policy: AugmentationPolicy | None) -> Loaded:
        """The part that waits for files and decoders, and so may run in a thread."""
        if len(indices) == 0:
            _, images, labels, _ = self._load(self.indices[:1], draws, None)
            return indices, images[:0], None if labels is None else labels[:0], draws
        crops = policy.crops(draws) if policy else None
        images, labels = self.samples.read(indices, self.frame, crops)
        if self.samples.labels is not None:
            labels = torch.from_numpy(self.samples.labels[indices])
        return indices, images, labels, draws

    def _finish(
        self, loaded: Loaded, policy: AugmentationPolicy | None, device: torch.device | str
    ) -> tuple[Tensor, Tensor | None]:
        _, images, values, draws = loaded
        images = as_float(images.to(device))
        labels = None
        if self.outputs is not None and values is not None:
            labels = self._lookup.to(device)[values.to(device)]
        if policy and self.samples.masks is None:
            images, _ = policy.apply(images, None, draws)
        elif policy:
            images, labels = policy.apply(images, labels, draws)
        if self.card.main_input in self.arrays:
            return images, labels
        images = images.reshape(len(images), *self.card.input_size)
        if not self.samples.normalized:
            images = normalize(images, self.card)
        return images.contiguous(), labels

    def _assemble(self, images: Tensor, labels: Tensor | None, indices: Ints) -> Batch:
        inputs, mask = [], None
        for place, spec in enumerate(self.card.signature):
            tensor = images
            if place in self.arrays:
                given = self.arrays[place][indices].astype(spec.dtype)
                tensor = torch.from_numpy(given).to(images.device)
            if spec.mask and mask is None:
                mask = tensor.bool() == (spec.mask == "real")
            inputs.append(tensor)
        return Batch(tuple(inputs), labels, mask, self.card.main_input)


class Feed:
    """`train` is learnt from, `holdout` may steer, and `report` is only ever scored."""

    def __init__(self, dataset: Dataset, card: Card, seed: int = 0) -> None:
        self.dataset, self.card, self.seed = dataset, card, seed
        self.notes: tuple[str, ...] = ()
        self.task: Task | None = dataset.summary.task if card.task_info.labels else None
        self._outputs = self._match_classes()
        self._choose_normalization()
        self._splits = {name: self._view(name) for name in dataset.splits}
        usable = [
            name
            for name, samples in dataset.splits.items()
            if samples.labelled or dataset.summary.task is None
        ]
        # Where only the training images have labels, loading has held some out already.
        self.report = self._splits["test" if "test" in usable else "val"]
        self._spare = [name for name in self._splits if name != self.report.name and name != "test"]

    @property
    def trainable(self) -> bool:
        """Whether there is anything besides the report split."""
        return bool(self._spare)

    @property
    def train(self) -> Split:
        return self._roles[0]

    @property
    def holdout(self) -> Split:
        return self._roles[1]

    def split(self, name: str) -> Split:
        """A whole split of the dataset, or the `holdout`."""
        if name == "holdout":
            return self.holdout
        if (found := self._splits.get(split_named(name) or name)) is None:
            choices = suggest(name, [*self._splits, "holdout"])
            raise InvalidRequestError(f"the dataset has no split {name!r}; {choices}")
        return found

    @cached_property
    def _roles(self) -> tuple[Split, Split]:
        if not self.trainable:
            raise InvalidRequestError(
                f"the dataset has only a {self.report.name!r} split, which is kept for scoring; "
                "add a 'train' split, or give the images with no split folder to have them divided"
            )
        whole, *others = (self._splits[name] for name in self._spare)
        if others and others[0].labelled >= whole.labelled:
            return whole, others[0]
        least, most = HOLDOUT_RANGE
        count = max(round(HOLDOUT_SHARE * len(whole)), min(least, len(whole) // 10), 1)
        kept, held = hold_out(
            whole.samples, min(count, most), self.seed, balanced=self.dataset.balanced
        )
        train = replace(whole, indices=kept if len(kept) else held)
        return train, replace(whole, name="holdout", indices=held)

    def _match_classes(self) -> Tensor | None:
        summary, card, legend = self.dataset.summary, self.card, self.dataset.legend
        if self.task is None:
            if summary.task is not None:
                self.notes += ("The model's output is not class scores, so labels go unused.",)
            return None
        if summary.task != card.task_info.labels:
            raise MismatchError(
                f"the model does {card.task}, and the dataset is labelled for {summary.task}; "
                "to use only its images, load it with layout='unlabelled'"
            )
        found = match(summary.classes, card, legend.examples if legend else {})
        self.card = card.model_copy(update={"classes": found.names})
        self.notes += (found.note,) if found.note else ()
        return torch.tensor(found.outputs) + card.class_offset

    def _choose_normalization(self) -> None:
        """Random weights have no habits yet, so they get the data's own statistics."""
        card, summary = self.card, self.dataset.summary
        samples = next(iter(self.dataset.splits.values()))
        if card.weights != "random" or card.mean is not None or card.std is not None:
            return
        if len(card.input_size) != 3 or not samples.are_images or samples.normalized:
            return
        mean, std = summary.mean, tuple(value or 1.0 for value in summary.std)
        if len(mean) != (channels := card.input_size[0]):
            mean, std = ((sum(values) / len(values),) * channels for values in (mean, std))
        self.card = card.model_copy(update={"mean": mean, "std": std})

    def _view(self, name: str) -> Split:
        samples = self.dataset.splits[name].encoded(self.card)
        outputs = self._outputs if samples.labelled else None
        indices, card = np.arange(len(samples)), self.card
        arrays = match_arrays(samples, card)
        frame = _frame(samples, card) if takes_images(samples, card) else None
        return Split(name, samples, indices, card, frame, outputs, self.dataset.legend, arrays)


def _frame(samples: Samples, card: Card) -> Frame | None:
    shape = samples.shape
    if samples.are_images and len(card.input_size) == 3:
        check_channels(shape[0] if shape else 3, card.input_size[0])
        # A crop would leave pixels of a mask unscored, or cut images that are prepared already.
        prepared = shape is not None and shape[1:] == card.input_size[1:]
        return Frame.of(card, crop=not card.task_info.dense and not prepared)
    check_reshape(shape, card.input_size)
    return Frame(shape[0], shape[1], shape[2]) if shape and samples.are_images else None
