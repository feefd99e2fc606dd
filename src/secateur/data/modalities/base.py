"""What a modality provides, with defaults for arrays that reach the model as they are."""

from dataclasses import dataclass
from typing import ClassVar

from secateur.data.augment import AugmentationPolicy
from secateur.data.batch import Batch
from secateur.data.dataset import Dataset
from secateur.data.image_shape import ImageShape, check_reshape
from secateur.data.samples import Ints, Samples
from secateur.data.splicing import Splicer
from secateur.spec.datasets import Augmentation, DatasetSummary
from secateur.spec.models import Card
from secateur.spec.previews import Previews

SHOWN_SAMPLES = 10


@dataclass(frozen=True)
class Modality:
    samples: Samples
    card: Card

    name: ClassVar[str] = "array"
    """As `Card.modality` has it."""

    @classmethod
    def preview(cls, dataset: Dataset) -> Previews:
        """What a page shows of a dataset."""
        return Previews()

    def fitted_card(self, summary: DatasetSummary) -> Card:
        """The card, with whatever preprocessing a model that has learnt nothing takes from data."""
        return self.card

    def frame(self) -> ImageShape | None:
        """What images are read in. It refuses samples that the model cannot take."""
        if self.card.inputs:  # those are matched by name
            return None
        check_reshape(shape := self.samples.shape, self.card.input_size)
        return (
            ImageShape(shape[0], shape[1], shape[2]) if shape and self.samples.are_images else None
        )

    def augmentation(self, wanted: Augmentation) -> AugmentationPolicy | None:
        """The random changes that training makes."""
        return None

    def splicer(self) -> Splicer | None:
        """What makes new samples of a batch's own, for a teacher to label."""
        return None

    def shown(self, batch: Batch, indices: Ints) -> list[dict[str, str]]:
        """The `picture` or the `text` of a `ChangedAnswer` for each of a batch's samples."""
        return [{"text": self.samples.describe(index)} for index in indices]

    def likely_fault(self, lengths: Ints | None) -> str:
        """What to check first in the preprocessing, where a trained model scores at chance."""
        return "the inputs' scale (they reach it as given; prepare them as in its training)"


def spread(indices: Ints) -> Ints:
    """As many as a preview shows, evenly apart."""
    return indices[:: max(1, len(indices) // SHOWN_SAMPLES)][:SHOWN_SAMPLES]
