"""Images: framed, normalised, augmented, and shown as pictures."""

import numpy as np
import torch

from secateur.data.augment import AugmentationPolicy
from secateur.data.batch import Batch
from secateur.data.dataset import Dataset
from secateur.data.image_shape import ImageShape, as_float, check_channels
from secateur.data.modalities.base import Modality, spread
from secateur.data.pictures import SCENE, THUMBNAIL, color, overlay, picture, pixels
from secateur.data.samples import Ints, Samples
from secateur.spec.datasets import Augmentation, DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.previews import Previews, Strip, Swatch

_SHOWN_CLASSES, _MOST_SWATCHES = 20, 256


class ImageModality(Modality):
    name = "image"

    @classmethod
    def preview(cls, dataset: Dataset) -> Previews:
        """A few images of each of the first classes, or a segmenter's scenes under their masks."""
        samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
        names = dataset.summary.classes
        groups: dict[str | None, Ints] = {None: np.arange(len(samples))}
        if samples.labels is not None:
            shown = enumerate(names[:_SHOWN_CLASSES])
            groups = {name: np.flatnonzero(samples.labels == n) for n, name in shown}
        strips = (
            Strip(name=name, pictures=_pictures(dataset, samples, spread(members)))
            for name, members in groups.items()
            if len(members)
        )
        legend = (Swatch(name=n, color=color(i)) for i, n in enumerate(names[:_MOST_SWATCHES]))
        return Previews(strips=tuple(strips), legend=tuple(legend) if dataset.legend else ())

    def fitted_card(self, summary: DatasetSummary) -> Card:
        """Random weights have no habits yet, so they get the data's own statistics."""
        card = self.card
        if card.weights != "random" or card.mean or card.std or self.samples.normalized:
            return card
        mean, std = summary.mean, tuple(value or 1.0 for value in summary.std)
        if len(mean) != (channels := card.input_size[0]):
            mean, std = ((sum(values) / len(values),) * channels for values in (mean, std))
        return card.model_copy(update={"mean": mean, "std": std})

    def frame(self) -> ImageShape:
        samples, card, shape = self.samples, self.card, self.samples.shape
        check_channels(shape[0] if shape else 3, card.input_size[0])
        # A crop would leave pixels of a mask unscored, or cut images that are prepared already.
        prepared = shape is not None and shape[1:] == card.input_size[1:]
        prepared &= samples.normalized or not card.processor
        whole = card.task_info.dense and card.resize in (None, "stretch")
        if not whole and card.task_info.dense and card.task_info.learns and samples.labelled:
            raise MismatchError(
                'resize: labels that are maps must keep their frame; write "stretch"'
            )
        return ImageShape.of(card, crop=not (whole or prepared))

    def augmentation(self, wanted: Augmentation) -> AugmentationPolicy:
        return AugmentationPolicy.choose(wanted, self.samples, self.card)

    def shown(self, batch: Batch, indices: Ints) -> list[dict[str, str]]:
        return [{"picture": picture(x, THUMBNAIL)} for x in pixels(batch.main_input, self.card)]

    def likely_fault(self, lengths: Ints | None) -> str:
        if self.samples.normalized:
            return super().likely_fault(lengths)
        mean, std = self.card.mean, self.card.std
        now = "none" if mean is None else f"mean {list(mean)}, std {std}"
        return f"the normalisation (now {now}; set `mean` and `std` to what it was trained with)"


def _pictures(dataset: Dataset, samples: Samples, indices: Ints) -> tuple[str, ...]:
    images, masks = samples.read(indices, _preview_shape(samples.shape))
    if masks is None or dataset.legend is None:
        return tuple(picture(image, THUMBNAIL) for image in as_float(images))
    masks = torch.from_numpy(dataset.legend.labels)[masks.long()]
    return tuple(overlay(*pair, SCENE) for pair in zip(as_float(images), masks, strict=True))


def _preview_shape(shape: tuple[int, ...] | None) -> ImageShape:
    if shape is None:
        return ImageShape(3, THUMBNAIL, THUMBNAIL, crop=1.0)
    channels, height, width = shape
    scale = min(1.0, SCENE / max(height, width))
    return ImageShape(channels, max(1, round(scale * height)), max(1, round(scale * width)))
