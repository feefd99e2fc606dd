"""A split: some of a dataset's samples, in batches that one model can take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.augment import AugmentationPolicy
from secateur.data.batch import Batch
from secateur.data.dataset import IGNORE, Legend
from secateur.data.distortions import Distortion, DistortionParameters
from secateur.data.image_shape import (
    Floats,
    ImageShape,
    as_float,
    normalize,
)
from secateur.data.modalities import ImageModality, Modality, modality_for
from secateur.data.objective import Objective
from secateur.data.resident import Resident
from secateur.data.samples import Array, Ints, Samples
from secateur.data.threads import read_ahead
from secateur.spec.datasets import Augmentation
from secateur.spec.distortions import Augment
from secateur.spec.models import Card

_LENGTH_WINDOW = 8  # a shuffled pass sorts this many batches at a time by length

Loaded = tuple[Ints, Tensor, Tensor | None, Floats]
"""The samples' indices, their main inputs and labels as stored, and their random draws."""


@dataclass(frozen=True, eq=False)
class Split:
    """Some of a dataset's samples, as one model takes them."""

    name: str
    samples: Samples
    indices: Ints
    card: Card
    frame: ImageShape | None
    labelled: bool
    outputs: Tensor | None
    """For each class of the dataset, the model's output; for a regressor, the number itself."""
    legend: Legend | None
    arrays: Mapping[int, Array] = field(default_factory=dict)
    """By their place, the inputs that are not read as images."""
    lengths: Ints | None = None
    """Where the model's length is free, the place after each sample's last real token."""
    objective: Objective = field(default_factory=Objective)
    suits_task: bool = True
    """False for labels that only the user's own metric or loss can read."""
    for_learning: bool = False
    """Whether nothing is scored on its smaller subsets, which may then part a sample's rows."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def count(self) -> int:
        """The samples that it is scored by. A query or a long text takes several of its rows."""
        return self.samples.count(self.indices)

    @property
    def modality(self) -> Modality:
        return modality_for(self.samples, self.card)

    @property
    def has_images(self) -> bool:
        """Whether the model's main input is an image."""
        return isinstance(self.modality, ImageModality)

    def subset(self, count: int, seed: int) -> Self:
        """At most `count` samples, drawn at random."""
        if count >= len(self):
            return self
        samples, random, half = self.samples, np.random.default_rng(seed), len(self) // 2
        if self.for_learning and samples.groups is not None and not samples.paired and count < half:
            # A repair needs rows of many groups. They come from those that larger subsets keep too.
            return self.of(random.permutation(samples.subset(self.indices, half, random))[:count])
        return self.of(samples.subset(self.indices, count, random))

    def typical(self, count: int) -> Self:
        """Those nearest to the length that the model's costs are counted at, which pad little."""
        if self.lengths is None or not (length := self.card.dims.get("sequence")):
            return self.subset(count, 0)
        distances = np.abs(self.lengths[self.indices] - length)
        return self.of(self.indices[distances.argsort(kind="stable")[:count]])

    def of(self, indices: Ints) -> Self:
        """These samples, by length where they have one, so that a plain pass pads little."""
        indices = np.sort(indices)
        if self.lengths is not None:
            indices = indices[self.lengths[indices].argsort(kind="stable")]
        return replace(self, indices=indices)

    def class_counts(self) -> Tensor:
        """The samples, or for masks the pixels, that belong to each output of the model."""
        assert self.outputs is not None
        counts = torch.zeros(self.card.class_offset + self.card.class_count, dtype=torch.long)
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
        policy, order = self._policy(augment), self._order(batch_size, seed)
        resident = self._resident(torch.device(device)) if policy else None

        def load(number: int) -> Loaded:
            indices = order[number * batch_size : (number + 1) * batch_size]
            draws = np.random.default_rng([seed or 0, number, 1]).random(
                (len(indices), AugmentationPolicy.DRAWS)
            )
            return self._load(indices[rank::world], draws[rank::world], policy, resident)

        numbers = range(start, -(-len(order) // batch_size))
        loads = read_ahead(
            load, numbers, 0 if resident else self.samples.loader_workers(self.frame)
        )
        for number, loaded in enumerate(loads, start):
            images, labels = self._finish(loaded, policy, device)
            if isinstance(augment, Distortion):
                random = np.random.default_rng([seed or 0, number, 2])
                draw = DistortionParameters.new(augment, random, batch_size, mirror=self.mirrorable)
                images = draw[rank::world](images)
            yield self._assemble(images, labels, loaded[0])

    def take(self, positions: Tensor) -> Batch:
        """One plain batch of the samples at these positions."""
        return next(replace(self, indices=self.indices[positions.numpy()]).batches(len(positions)))

    @cached_property
    def mirrorable(self) -> bool:
        """Whether an image keeps its class in a mirror."""
        return AugmentationPolicy.choose(Augmentation(), self.samples, self.card).flip

    def _order(self, batch_size: int, seed: int | None) -> Ints:
        """Shuffled if there is a seed, and then with samples of like length in each batch."""
        if seed is None:
            return self.indices
        random = np.random.default_rng(seed)
        order = random.permutation(self.indices)
        if self.lengths is not None:
            whole = len(order) // batch_size * batch_size
            for start in range(0, whole, _LENGTH_WINDOW * batch_size):
                window = order[start : min(whole, start + _LENGTH_WINDOW * batch_size)]
                by_length = window[self.lengths[window].argsort(kind="stable")]
                window[:] = random.permutation(by_length.reshape(-1, batch_size)).ravel()
        return order

    @cached_property
    def _lookup(self) -> Tensor:
        """The model's output for each label, or for each value of a mask."""
        assert self.outputs is not None
        if self.legend is None:
            return self.outputs
        labels = torch.from_numpy(self.legend.labels)
        return torch.where(labels == IGNORE, IGNORE, self.outputs[labels.clamp(min=0)])

    def _policy(self, augment: Augment) -> AugmentationPolicy | None:
        if augment is False or isinstance(augment, Distortion):
            return None
        if (
            augment is True
            and self.labelled
            and self.card.task_info.numeric
            and self.card.task_info.learns
        ):
            return None  # a flip or a crop would falsify the labels
        return self.modality.augmentation(Augmentation() if augment is True else augment)

    def _resident(self, device: torch.device) -> Resident | None:
        """On a GPU, decoding would be slower than training, so images that fit stay there."""
        if device.type != "cuda" or self.frame is None or self.samples.masks is not None:
            return None
        if device not in self._residents:
            self._residents[device] = Resident.of(self.samples, self.indices, self.frame, device)
        return self._residents[device]

    @cached_property
    def _residents(self) -> dict[torch.device, Resident | None]:
        return {}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_residents"}

    def _load(
        self,
        indices: Ints,
        draws: Floats,
        policy: AugmentationPolicy | None,
        resident: Resident | None = None,
    ) -> Loaded:
        """The part that waits for files and decoders, and so may run in a thread."""
        if len(indices) == 0:
            _, images, labels, _ = self._load(self.indices[:1], draws, None)
            return indices, images[:0], None if labels is None else labels[:0], draws
        crops = policy.crops(draws) if policy else None
        if resident:
            images, labels = resident.read(indices, crops), None
        else:
            images, labels = self.samples.read(indices, self.frame, crops)
        if self.samples.targets is not None:
            # Images and boxes do not follow their input's crop, so they are left out with it.
            usable = self.labelled and not (policy and self.card.task_info.dense)
            labels = self.samples.read_targets(indices, self.card, self.outputs) if usable else None
        elif self.samples.labels is not None:
            labels = torch.from_numpy(self.samples.labels[indices])
        return indices, images, labels, draws

    def _finish(
        self, loaded: Loaded, policy: AugmentationPolicy | None, device: torch.device | str
    ) -> tuple[Tensor, Tensor | None]:
        _, images, values, draws = loaded
        images = as_float(images.to(device, non_blocking=True))
        labels = None
        if self.labelled and values is not None:
            labels = values.to(device, non_blocking=True)
            if self.samples.targets is None:
                labels = self._lookup.to(device, non_blocking=True)[labels]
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
        inputs = [images] * len(self.card.signature)
        longest = None if self.lengths is None else max(2, self.lengths[indices].max(initial=0))
        free = next((spec.shape[1:2] for spec in self.card.signature if spec.mask), ())
        for place, array in self.arrays.items():
            spec = self.card.signature[place]
            given = (
                array[indices, :longest] if longest and spec.shape[1:2] == free else array[indices]
            )
            tensor = torch.from_numpy(given.astype(spec.dtype))
            inputs[place] = tensor.to(images.device, non_blocking=True)
        if labels is not None and self.samples.per_token:
            labels = labels[:, :longest]
        return Batch.of(self.card, inputs, labels, torch.tensor(indices))
