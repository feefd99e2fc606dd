"""Images labelled with boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from secateur.data.image_shape import ImageShape
from secateur.data.samples import IGNORE, Array, Files, Ints
from secateur.spec.models import Card

CROWD, DIFFICULT = 1, 2
"""Neither is found or missed. A box matches a crowd that it lies in, and the other by its IoU."""


class Scene(NamedTuple):
    height: int
    width: int
    boxes: Array
    """(M, 6): left, top, right and bottom as shares of the image, the class, and 0 or a mark."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BoxedFiles(Files):
    """`targets` holds a `Scene` for each image."""

    most_boxes: int

    def read_targets(self, indices: Ints, card: Card, outputs: Tensor | None) -> Tensor:
        """(N, `most_boxes`, 6), with corners in the model's input pixels and its own classes.

        Scaling an axis changes no IoU, so AP is the same there as in the original images.
        """
        assert self.targets is not None
        frame, rows = ImageShape.of(card, crop=card.resize != "stretch"), []
        for scene in self.targets[indices]:
            tall, wide, top, left = frame.cover(scene.height, scene.width)
            row = torch.tensor(scene.boxes)
            row[:, :4] = row[:, :4] * torch.tensor([wide, tall] * 2) - torch.tensor([left, top] * 2)
            if outputs is not None:
                row[:, 4] = outputs[row[:, 4].long()]
            rows.append(row)
        return pad_labels(rows, self.most_boxes)


def pad_labels(rows: Sequence[Tensor], length: int) -> Tensor:
    """Each image's (M, 6) boxes in one tensor, filled up with `IGNORE`."""
    padded = torch.full((len(rows), length, 6), float(IGNORE))
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
