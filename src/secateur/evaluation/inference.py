"""Running a model for its answers: in eval mode, in float32, within the memory there is."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from secateur.data.feed import Batch, Split
from secateur.memory import is_out_of_memory
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.models import Card


def positions(card: Card) -> int:
    """The pixels, or time steps, of one input."""
    return math.prod(card.input_size[1:])


def resized(logits: Tensor, size: torch.Size) -> Tensor:
    """A segmenter's (N, C, h, w) logits at `size`; a classifier's as they are."""
    if logits.shape[2:] == size:
        return logits
    return functional.interpolate(logits, size, mode="bilinear", align_corners=False)


class Predictor:
    """A frozen copy of a model, on the device that computes."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = copy.deepcopy(model).to(device).eval().requires_grad_(False)
        self.device = device
        self._most = 2**31  # images in one pass; falls when memory runs out

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Float32 logits. Only under the caller's autocast are they computed in less."""
        while True:
            try:
                return torch.cat([self._logits(part) for part in images.split(self._most)])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or min(self._most, len(images)) == 1:
                    raise
                self._most = min(self._most, len(images)) // 2

    def _logits(self, images: Tensor) -> Tensor:
        if images.ndim == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        return self.model.logits(images).float()

    def sweep(
        self, split: Split, progress: Span, augment_seed: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Each batch of a split with its logits; augmented if there is a seed to do it with."""
        # A CPU is fastest when a batch stays in its cache, a GPU when it is kept full.
        budget = 2**17 if self.device.type == "cpu" else 2**23
        size = max(1, min(512, budget // positions(self.model.card)))
        augment = augment_seed is not None
        batches = split.batches(size, seed=augment_seed, augment=augment, device=self.device)
        for index, batch in enumerate(batches):
            progress.report(index * size / len(split))
            # By default cuDNN computes float32 convolutions with a 10-bit mantissa.
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                logits = self(batch.images)
            yield batch, logits
