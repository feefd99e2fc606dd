"""Inputs with their labels: image files that are decoded on demand, or arrays in memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

from secateur.data.cache import RowCache
from secateur.data.image_shape import Floats, ImageShape, as_float
from secateur.data.images import decode, decode_mask
from secateur.data.tree import Tree
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card

IGNORE = -100
"""A label that counts in no loss or score. It is torch's default `ignore_index`."""

Ints = npt.NDArray[np.int64]
Array = npt.NDArray[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Samples(ABC):
    inputs: Array
    """One entry for each sample."""
    labels: Ints | None = None
    """(N,) positions in the dataset's classes."""
    targets: Array | None = None
    """Any other labels: (N, classes) flags, (N, ...) numbers, or (N, C, H, W) images."""
    masks: Array | None = None
    pixels: Ints | None = None
    """(N, classes): how much of each mask belongs to each class."""
    shape: tuple[int, ...] | None = None
    """Of every sample, or None where sizes are mixed. Three axes make it an image."""
    normalized: bool = False
    """Whether the values are a model's inputs already."""
    named: Mapping[str, Array] = field(default_factory=dict)
    """Every input array as it was given, for a model that takes several, or whole numbers."""
    name: str = ""
    """The one of them that `inputs` was made from."""
    paired: bool = False
    """Whether rows 2i and 2i + 1 are the texts of one pair, with its score and i as `targets`."""
    groups: Ints | None = None
    """(N,), rising. Rows of one number, such as a text's windows, are scored and kept together."""
    notes: tuple[str, ...] = ()
    """What `encoded` had to change."""

    per_token: ClassVar[bool] = False
    """Whether `targets` is (N, L), padded as the tokens are."""

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def labelled(self) -> bool:
        return any(each is not None for each in (self.labels, self.targets, self.masks))

    @property
    def are_images(self) -> bool:
        return self.shape is None or len(self.shape) == 3

    def take(self, indices: Ints) -> Self:
        return replace(
            self,
            inputs=self.inputs[indices],
            named={name: array[indices] for name, array in self.named.items()},
            labels=None if self.labels is None else self.labels[indices],
            targets=None if self.targets is None else self.targets[indices],
            masks=None if self.masks is None else self.masks[indices],
            pixels=None if self.pixels is None else self.pixels[indices],
            groups=None if self.groups is None else self.groups[indices],
        )

    def shuffled(self, indices: Ints, random: np.random.Generator) -> Ints:
        """These samples in a random order, from which a subset is the first so many."""
        if self.groups is None:
            return random.permutation(indices)
        turns = random.permutation(self.groups[-1] + 1)[self.groups[indices]]
        return indices[turns.argsort(kind="stable")]

    def boundary(self, order: Ints, count: int) -> int:
        """The most rows up to `count` that part no group of a shuffle; or else its first group."""
        if self.groups is None or not 0 < count < len(order):
            return count
        ends = np.append(np.flatnonzero(np.diff(self.groups[order])) + 1, len(order))
        return int(ends[ends <= count].max(initial=ends[0]))

    def subset(self, indices: Ints, count: int, random: np.random.Generator) -> Ints:
        """Some of these rows that can be scored by themselves."""
        order = self.shuffled(indices, random)
        return order[: self.boundary(order, count)]

    def shared(self) -> Ints:
        """The rows that both parts of a division need, as queries need their corpus."""
        return np.empty(0, np.int64)

    def count(self, indices: Ints) -> int:
        """The samples that a report speaks of, such as the questions that these windows are of."""
        if self.groups is None or self.paired:
            return len(indices)
        return len(np.unique(self.groups[indices]))

    def class_counts(self, indices: Ints, classes: int) -> Ints:
        """The samples of each class; for masks, the pixels."""
        if self.labels is not None:
            return np.bincount(self.labels[indices], minlength=classes)
        assert self.pixels is not None
        return self.pixels[indices].sum(axis=0)

    def read_targets(self, indices: Ints, card: Card, outputs: Tensor | None) -> Tensor:
        """`outputs` has the model's output for each class, where both have classes."""
        assert self.targets is not None
        targets = as_float(torch.from_numpy(self.targets[indices]))
        if outputs is None:
            return targets
        unknown = targets.new_full((len(targets), card.num_classes or 0), IGNORE)
        return unknown.index_copy_(1, outputs, targets)

    def describe(self, index: int) -> str:
        """One sample in words, for a report that cannot draw it."""
        return f"Sample {index}"

    def encoded(self, card: Card) -> "Samples":
        """The samples as a model with this card takes them."""
        return self

    def loader_workers(self, frame: ImageShape | None) -> int:
        """How many threads should read ahead."""
        return 0

    @abstractmethod
    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Images (N, C, H, W) in `frame`, as bytes or floats, and the values of masks (N, H, W).

        Samples that are not images take no frame, and keep their shape.
        """

    @abstractmethod
    def mask(self, index: int) -> tuple[str, Array]:
        """What to call one mask in a message, and its values at full size."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Arrays(Samples):
    brightest: float | None = None
    """The greatest value, for images that pass 1 and whose scale nothing states."""
    channels_last: bool = False
    """Whether images are laid out (H, W, C) for a model that takes them so, and as they are."""

    @property
    def are_images(self) -> bool:
        return super().are_images and not self.channels_last

    def encoded(self, card: Card) -> Samples:
        assert self.shape is not None
        if self.are_images and self.shape != card.input_size == (*self.shape[1:], self.shape[0]):
            inputs, targets = (
                np.moveaxis(x, 1, 3) if x is not None and x.ndim == 4 else x
                for x in (self.inputs, self.targets)
            )
            assert inputs is not None
            return replace(
                self, inputs=inputs, targets=targets, shape=card.input_size, channels_last=True
            )
        if self.brightest is None or not card.takes_images:
            return self
        if card.mean is None and card.std is None:
            return replace(self, normalized=card.weights != "random")
        if max((*(card.mean or ()), *(card.std or ()))) <= 1:
            raise MismatchError(
                f"the images reach {self.brightest:g}, and the model's mean and std are for pixels "
                "from 0 to 1; load the dataset with pixel_max=255 (or whatever white is) if they "
                "are pixels, or with normalized=True if they are the model's inputs already"
            )
        return self

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        images = as_float(torch.from_numpy(self.inputs[indices]))
        if frame is None:
            return images, None if self.masks is None else torch.from_numpy(
                self.masks[indices]
            ).long()
        masks = None
        if self.masks is not None:
            masks = frame.fit_masks(torch.from_numpy(self.masks[indices]))
        return _enlarge(frame.fit_batch(images), masks, frame, crops)

    def mask(self, index: int) -> tuple[str, Array]:
        assert self.masks is not None
        return f"number {index}", self.masks[index]


@dataclass(frozen=True, kw_only=True, eq=False)
class Files(Samples):
    """`inputs` and `masks` are files of `tree`.

    For a small frame each image is decoded once, and batches are then cut from the cache. Larger
    ones are decoded every time, so that a random crop is taken at the full resolution.
    """

    tree: Tree
    _caches: dict[ImageShape, RowCache] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_caches": {}}

    def loader_workers(self, frame: ImageShape | None) -> int:
        return 0 if frame and frame.small else self.tree.settings.loader_workers

    def read(
        self, indices: Ints, frame: ImageShape | None, crops: Floats | None = None
    ) -> tuple[Tensor, Tensor | None]:
        assert frame is not None
        if frame.small:
            cache = self._cache(frame)
            rows = [
                cache.get(int(self.inputs[index]), partial(self._row, index, frame))
                for index in indices.tolist()
            ]
            return _enlarge(*self._unpack(rows, frame), frame, crops)
        rows = [
            self._row(index, frame, None if crops is None else crops[position])
            for position, index in enumerate(indices.tolist())
        ]
        return self._unpack(rows, frame)

    def mask(self, index: int) -> tuple[str, Array]:
        assert self.masks is not None
        return self.tree.names[self.masks[index]], decode_mask(self.tree, self.masks[index])

    def _cache(self, frame: ImageShape) -> RowCache:
        if frame not in self._caches:
            width = (frame.channels + 2 * (self.masks is not None)) * frame.height * frame.width
            self._caches[frame] = RowCache(self.tree, f"{frame} {width}", width)
        return self._caches[frame]

    def _row(self, index: int, frame: ImageShape, crop: Floats | None = None) -> bytes:
        """An image as (H, W, C) bytes, followed by its mask in 16 bits."""
        enough = 4 * max(frame.height, frame.width)
        image = decode(self.tree, self.inputs[index], frame.channels, enough)
        row = frame.fit_image(image, crop).tobytes()
        if self.masks is None:
            return row
        mask = Image.fromarray(self.mask(index)[1].astype(np.int32))
        return row + np.asarray(frame.fit_image(mask, crop, mask=True), np.uint16).tobytes()

    def _unpack(self, rows: list[bytes], frame: ImageShape) -> tuple[Tensor, Tensor | None]:
        shape = len(rows), frame.height, frame.width, frame.channels
        table = np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(rows), -1)
        pixels, rest = np.hsplit(table, [frame.channels * frame.height * frame.width])
        images = torch.from_numpy(pixels.reshape(shape).transpose(0, 3, 1, 2).copy())
        if self.masks is None:
            return images, None
        masks = rest.view(np.uint16).astype(np.int64)
        return images, torch.from_numpy(masks.reshape(-1, frame.height, frame.width))


def _enlarge(
    images: Tensor, masks: Tensor | None, frame: ImageShape, crops: Floats | None
) -> tuple[Tensor, Tensor | None]:
    if crops is None:
        return images, masks
    if masks is not None:
        masks = frame.enlarge(masks, crops, mask=True)
    return frame.enlarge(images, crops), masks
