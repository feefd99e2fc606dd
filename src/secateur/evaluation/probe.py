"""Comparing models' outputs on a few fixed samples, with no labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.context import Context
from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.evaluation.inference import Predictor, positions
from secateur.memory import reusing_memory
from secateur.model.graph import map_leaves
from secateur.model.module import Model
from secateur.spec.datasets import Augmentation
from secateur.spec.models import Card
from secateur.tasks import task_of

Outputs = list[Any]
"""A model's output for each of a probe's batches, on the CPU."""

_RUINED = 1e30


def probing_batch(card: Card, device: torch.device) -> int:
    """A CPU is fastest when a batch stays in its cache, a GPU when it is kept full."""
    return max(2, min(128, (2**17 if device.type == "cpu" else 2**21) // positions(card)))


class Probe:
    """Samples that no repair learns from, held in memory."""

    def __init__(self, split: Split, context: Context) -> None:
        self.split, self._context, self._task = split, context, task_of(split.card)
        size = probing_batch(split.card, context.device)
        # A model may know these by heart, so texts are spliced, and images moved and mirrored.
        # Those are not zoomed, which would flatter a lower resolution.
        batches = split.batches(size, seed=context.seed, augment=Augmentation(area=1))
        if self._task.learnt_by_heart and (splicer := split.modality.splicer()):
            batches = map(partial(splicer, random=np.random.default_rng(context.seed)), batches)
        self._batches = [replace(batch, labels=None) for batch in batches]

    def outputs(self, model: Model) -> Outputs:
        predict, outputs = Predictor(model, self._context.device), []
        with reusing_memory():
            for done, batch in enumerate(self._batches):
                self._context.reporter.progress("comparing", done / len(self._batches))
                outputs.append(map_leaves(lambda x: x if x is None else x.cpu(), predict(batch)))
        return outputs

    def reference(self, model: Model) -> Outputs:
        """The outputs of a model that others will be compared with."""
        key = "outputs", model, self.split.indices.tolist()
        return self._context.cache.get(key, lambda: self.outputs(model))

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        """The square of the mean root, since a plain mean is ruled by a few samples."""
        each = self._each(self._task.divergence, outputs, reference)
        return float(each.clamp(min=0).sqrt().mean().square().nan_to_num(_RUINED, _RUINED))

    def expected_drop(self, outputs: Outputs, reference: Outputs) -> float:
        """The score that would be lost if the reference's outputs were the truth."""
        each = self._each(self._task.expected_drop, outputs, reference)
        return float(each.mean().nan_to_num(_RUINED, _RUINED))

    def _each(
        self, measure: Callable[[Any, Any, Batch], Tensor], outputs: Outputs, reference: Outputs
    ) -> Tensor:
        return torch.cat(list(map(measure, outputs, reference, self._batches)))
