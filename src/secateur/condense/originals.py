"""Access to the real images by class, and building the condensed dataset that replaces them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from secateur.data.dataset import Contents, Dataset, Remarks
from secateur.data.distortions import DistortionParameters
from secateur.data.feed import Feed
from secateur.data.image_shape import ImageShape, normalize
from secateur.data.samples import Arrays, Ints, Samples
from secateur.data.summary import summarize
from secateur.spec.distortions import DsaAugmentation
from secateur.spec.models import Card

_HOLDOUT = 256  # validation images; few, as later training scores them after each short epoch


class RealImages:
    """A dataset's whole training split, preprocessed as the card says.

    Synthetic images, called tiles, are (classes, count, C, h, w) and normalised like the real ones.
    """

    def __init__(self, dataset: Dataset, card: Card, device: torch.device) -> None:
        self.feed, self.device = Feed(dataset, card), device
        self.card = self.feed.card
        self.split = self.feed.split("train")
        self.members = [
            np.flatnonzero(self.split.samples.labels == label)
            for label in range(len(dataset.summary.classes))
        ]
        """The indices of each class."""
        self._frame = ImageShape.of(self.card, crop=True)
        levels = torch.tensor([0.0, 1.0], device=device).view(2, 1, 1, 1)
        self.black, self.white = normalize(levels, self.card)

    def batches(self, indices: Ints, size: int) -> Iterator[Tensor]:
        batches = replace(self.split, indices=indices).batches(size, device=self.device)
        return (batch.main_input for batch in batches)

    def read(self, indices: Ints) -> Tensor:
        return next(self.batches(indices, len(indices)))

    def choose(self, label: int, count: int, random: np.random.Generator) -> Ints:
        """The indices of `count` images of a class, or of all if it has fewer."""
        return random.permutation(self.members[label])[:count]

    def draw(
        self, augment: DsaAugmentation | None, random: np.random.Generator, rows: int = 1
    ) -> DistortionParameters:
        """Sample an augmentation. With one row, all images get the same transform, as in DSA."""
        if augment is None:
            return DistortionParameters(DsaAugmentation(type="dsa"), (), torch.zeros(1, 1, 4))
        return DistortionParameters.new(augment, random, rows, mirror=self.split.mirrorable)

    def shrink(self, picks: list[Ints], size: tuple[int, int]) -> Tensor:
        """Initial tiles: each class's picked images, resized to `size`."""
        frame = ImageShape(self._frame.channels, *size)
        return torch.stack([frame.fit_batch(self.read(indices)) for indices in picks])

    def enlarge(self, tiles: Tensor) -> Tensor:
        """Upsample (N, C, h, w) tiles to the full image size, exactly as training will."""
        return self._frame.fit_batch(tiles)

    def to_bytes(self, tiles: Tensor) -> Tensor:
        pixels = (tiles - self.black) / (self.white - self.black)
        return pixels.mul(255).round().clamp(0, 255).byte().cpu()


def condensed(feed: Feed, tiles: Tensor) -> Dataset:
    """The feed's dataset with 8-bit tiles for its training images. Its other images stay real.

    A real holdout is kept so that training holds none of the few tiles out.
    """
    holdout = feed.holdout.subset(_HOLDOUT, feed.seed)
    splits = {
        "train": as_samples(tiles),
        "val": holdout.samples.take(holdout.indices),
        "test": feed.report.samples.take(feed.report.indices),
    }
    contents = Contents(splits, feed.dataset.summary.classes)
    return Dataset(splits, summarize(contents, "arrays", Remarks()))


def as_samples(tiles: Tensor) -> Samples:
    classes, count, *shape = tiles.shape
    labels = np.arange(classes).repeat(count)
    return Arrays(inputs=tiles.flatten(0, 1).numpy(), labels=labels, shape=tuple(shape))
