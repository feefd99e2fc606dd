"""A split's images, decoded once and kept on a GPU, where they are also cropped."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from secateur.data.image_shape import Floats, ImageShape
from secateur.data.samples import Ints, Samples
from secateur.data.threads import read_ahead

_MEMORY_SHARE = 0.25  # of what is free
_CHUNK = 64


@dataclass(frozen=True)
class Resident:
    """A crop is taken from the image at the model's size, so it is a little softer than one that
    is taken while decoding."""

    frame: ImageShape
    indices: Ints
    """Sorted."""
    images: Tensor
    """(N, C, H, W), as stored."""

    @classmethod
    def of(
        cls, samples: Samples, indices: Ints, frame: ImageShape, device: torch.device
    ) -> Self | None:
        """None where they would take too much of the device's memory."""
        indices = np.unique(indices)
        first, _ = samples.read(indices[:1], frame, None)
        if first.nbytes * len(indices) > _MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]:
            return None

        def decode(number: int) -> Tensor:
            return samples.read(indices[number * _CHUNK : (number + 1) * _CHUNK], frame, None)[0]

        numbers = range(math.ceil(len(indices) / _CHUNK))
        chunks = read_ahead(decode, numbers, samples.loader_workers(frame))
        return cls(frame, indices, torch.cat([chunk.to(device) for chunk in chunks]))

    def read(self, indices: Ints, crops: Floats | None) -> Tensor:
        rows = torch.from_numpy(self.indices.searchsorted(indices))
        images = self.images[rows.to(self.images.device, non_blocking=True)]
        return images if crops is None else self.frame.enlarge(images, crops)
