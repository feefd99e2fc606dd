"""The calibration set: the training samples that statistics and repairs are computed on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from secateur.context import Context
from secateur.cost.macs import count_macs
from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.model.execution import Hook, run_with_hooks
from secateur.model.graph import leaves
from secateur.model.inputs import channels_last
from secateur.model.module import SHAPE_BATCH, Model
from secateur.tasks import task_of

_FEW_IMAGES = 128
_SMALL_MACS, _COSTLY_MACS = 1.3e8, 1e9
_BATCH_FLOATS = 2**25  # the activations of one batch, which a backward pass keeps


def usual_images(model: Model) -> int:
    """All 1,024 for a small model. A costlier one has more positions in each, and gets fewer."""
    return round(
        min(1024, max(_FEW_IMAGES, 1024 * (_SMALL_MACS / max(1, count_macs(model))) ** 0.5))
    )


def usual_passes(model: Model) -> int:
    """On a costly model, block reconstruction doubles the time and has too few images to help."""
    return 2 if count_macs(model) <= _COSTLY_MACS else 0


@dataclass(frozen=True)
class Calibration:
    split: Split
    batch_size: int
    seed: int
    device: torch.device

    @classmethod
    def of(cls, model: Model, context: Context, images: int | None = None) -> "Calibration":
        split = context.data.train.subset(images or usual_images(model), context.seed)
        floats = sum(value.numel() for value in leaves(model.shapes.values)) // SHAPE_BATCH
        room = _BATCH_FLOATS * (8 if context.device.type == "cuda" else 1)
        return cls(split, min(256, max(2, room // floats)), context.seed, context.device)

    def __len__(self) -> int:
        return len(self.split)

    def fewer(self, share: float) -> "Calibration":
        """A subset, for statistics that need fewer samples than a fit. A small set stays whole."""
        return self.at_most(max(_FEW_IMAGES, round(share * len(self))))

    def at_most(self, count: int) -> "Calibration":
        return replace(self, split=self.split.subset(count, self.seed))

    def batches(
        self, progress: Callable[[float], None] = lambda _: None, *, augment: bool = False
    ) -> Iterator[Batch]:
        """The same images each time. Plain by default: a fit to shifted borders is a worse fit."""
        done = 0
        for batch in self.split.batches(
            self.batch_size, seed=self.seed, augment=augment, device=self.device
        ):
            yield replace(batch, inputs=channels_last(batch.inputs))
            done += len(batch)
            progress(done / len(self))

    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.seed)

    def tensors(self, model: Model) -> dict[str, Tensor]:
        return {name: tensor.to(self.device) for name, tensor in model.tensors().items()}


def fisher_probe(
    model: Model,
    tensors: Mapping[str, Tensor],
    batch: Batch,
    hooks: Mapping[str, Hook],
    generator: torch.Generator,
) -> Tensor:
    """Run the model under `hooks`, and give its task's probe to differentiate."""
    inputs = (tensor.clone() for tensor in batch.inputs)  # a model may write into them
    output = run_with_hooks(model.graph, tensors.__getitem__, *inputs, hooks=hooks, mask=batch.mask)
    return task_of(model.card).fisher_probe(output, batch, generator)
