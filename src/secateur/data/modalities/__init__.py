"""All that depends on what kind of thing a sample is: an image, a text, or any other array."""

from secateur.data.modalities.base import Modality
from secateur.data.modalities.image import ImageModality
from secateur.data.modalities.text import TextModality
from secateur.data.samples import Samples
from secateur.data.texts import Texts
from secateur.spec.models import Card

__all__ = ["ImageModality", "Modality", "modality_for", "modality_of"]


def modality_of(samples: Samples) -> type[Modality]:
    if isinstance(samples, Texts):
        return TextModality
    return ImageModality if samples.are_images else Modality


def modality_for(samples: Samples, card: Card) -> Modality:
    """As this model takes them. To one that reads a flat vector, an image is an array."""
    own = modality_of(samples)
    return (own if own.name == card.modality else Modality)(samples, card)
