"""The images that pruning learns from, and passes over them that watch each layer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from secateur.context import Context
from secateur.cost.macs import count_macs
from secateur.data.feed import Split
from secateur.model.execution import Interpreter
from secateur.model.graph import Node, leaves, main_output
from secateur.model.module import SHAPE_BATCH, Model

TEMPERATURE = 4.0
"""A model is sure of its training images. Softened, more than a few of them give a gradient."""

_FEW_IMAGES = 256
_BATCH_FLOATS = 2**25  # the activations of one batch, which a backward pass keeps

Watcher = Callable[[Interpreter, Node], Any]
"""Runs one node in place of `Interpreter.call`."""


def usual_images(model: Model) -> int:
    """As many as one pass of about 10^12 MACs covers, within bounds."""
    return min(1024, max(128, 10**12 // max(1, count_macs(model))))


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
        """For statistics that settle sooner than a fit does. A few images all stay."""
        count = max(_FEW_IMAGES, round(share * len(self)))
        return replace(self, split=self.split.subset(count, self.seed))

    def batches(
        self, progress: Callable[[float], None] = lambda _: None, *, augment: bool = False
    ) -> Iterator[Tensor]:
        """The same images each time. Plain by default: a fit to shifted borders is a worse fit."""
        done = 0
        for images, _ in self.split.batches(
            self.batch_size, seed=self.seed, augment=augment, device=self.device
        ):
            layout = torch.channels_last if images.ndim == 4 else torch.contiguous_format
            yield images.contiguous(memory_format=layout)
            done += len(images)
            progress(done / len(self))

    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.seed)

    def tensors(self, model: Model) -> dict[str, Tensor]:
        return {name: tensor.to(self.device) for name, tensor in model.tensors().items()}


def watch(
    model: Model, tensors: Mapping[str, Tensor], inputs: Tensor, watchers: Mapping[str, Watcher]
) -> Any:
    """The model's output in eval mode, with some nodes run by their watchers."""
    env = Interpreter.start(inputs.clone(), tensors.__getitem__)
    for node in model.graph.nodes:
        env.values[node.name] = watchers.get(node.name, Interpreter.call)(env, node)
        for name in model.graph.expiring[node.name]:
            del env.values[name]
    return env[model.graph.output]


def probe(model: Model, output: Any, generator: torch.Generator) -> Tensor:
    """A scalar whose gradient has the model's Fisher information as its covariance.

    That is the curvature of the divergence from the model's own answers, so no labels are needed.
    Outputs other than class scores are held to their squared error.
    """
    scores: object = main_output(output) if model.card.task else None
    total = torch.zeros((), device=generator.device, requires_grad=True)
    for leaf in leaves(output):
        if not (isinstance(leaf, Tensor) and leaf.requires_grad):
            continue
        noise = torch.randn(leaf.shape, generator=generator, device=leaf.device)
        if leaf is scores and leaf.shape[1] > 1:
            root = (leaf.detach() / TEMPERATURE).softmax(1).sqrt()
            noise = root * noise - root**2 * (root * noise).sum(1, keepdim=True)
            noise /= leaf[0, 0].numel() ** 0.5
        else:
            noise /= leaf.detach().square().sum().div(len(leaf) if leaf.ndim else 1).sqrt() + 1e-12
        total = total + (leaf * noise).sum()
    return total
