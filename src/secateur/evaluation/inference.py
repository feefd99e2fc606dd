"""Running a model for its answers: in eval mode, in float32, within the memory there is."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.memory import is_out_of_memory
from secateur.model.inputs import channels_last
from secateur.model.module import Model
from secateur.model.products import quick_linears
from secateur.span import Span
from secateur.spec.models import Card
from secateur.tasks.base import concatenate, map_tensors


def positions(card: Card) -> int:
    """The pixels, or time steps, of one input. A token counts as much as a 16x16 patch does."""
    if card.signature[card.main_input].dtype != "float32":
        return 256 * math.prod(card.input_size)
    return math.prod(card.input_size[1:])


def in_float32(output: Any) -> Any:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, output)


@contextmanager
def full_precision() -> Iterator[None]:
    """Really compute in float32. By default cuDNN does convolutions with a 10-bit mantissa."""
    backends: Any = torch.backends
    kernels = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
        backends.cudnn.rnn,
    )
    settings = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield
    finally:
        for kernel, setting in zip(kernels, settings, strict=True):
            kernel.fp32_precision = setting


class Predictor:
    """A frozen copy of a model, on the device that computes. There it may share the weights."""

    def __init__(self, model: Model, device: torch.device) -> None:
        shared = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
        self.model = copy.deepcopy(model, shared).to(device).eval().requires_grad_(False)
        self.device = device
        self._most = 2**31  # images in one pass; falls when memory runs out

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Any:
        """The output in float32. Only under the caller's autocast is it computed in less."""
        while True:
            try:
                starts = range(0, len(batch), self._most)
                return concatenate([self._run(batch[at : at + self._most]) for at in starts])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or min(self._most, len(batch)) == 1:
                    raise
                self._most = min(self._most, len(batch)) // 2

    def _run(self, batch: Batch) -> Any:
        inputs = tuple(tensor.to(self.device) for tensor in batch.inputs)
        with quick_linears():
            return in_float32(self.model(*channels_last(inputs)))

    def sweep(
        self, split: Split, progress: Span, augment_seed: int | None = None
    ) -> Iterator[tuple[Batch, Any]]:
        """Each batch of a split with its output; augmented if there is a seed to do it with."""
        # A CPU is fastest when a batch stays in its cache, a GPU when it is kept full.
        budget = 2**17 if self.device.type == "cpu" else 2**23
        size = max(1, min(512, budget // positions(split.card)))
        augment = augment_seed is not None
        batches = split.batches(size, seed=augment_seed, augment=augment, device=self.device)
        for index, batch in enumerate(batches):
            progress.report(index * size / len(split))
            with full_precision():
                output = self(batch)
            yield batch, output
