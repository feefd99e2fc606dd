"""The one scale on which all cuts are compared: divergence on a few training samples."""

import time
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from secateur.context import Context
from secateur.data.batch import Batch
from secateur.data.feed import Split
from secateur.evaluation.inference import Predictor, positions
from secateur.model.graph import Stored, leaves, map_leaves
from secateur.model.module import SHAPE_BATCH, Model
from secateur.quantize.int8 import as_delivered
from secateur.spec.datasets import Augmentation
from secateur.tasks import task_of

_FEWEST, _MOST = 24, 1024
_MOST_FLOATS = 2**26  # of the samples and one model's outputs, which stay in memory
_GAINS = 2 ** np.linspace(-1.5, 1, 41)


def seconds_per_sample(model: Model, context: Context) -> float:
    """What one forward pass takes, by the wall clock, on the device that computes."""
    predict, size = Predictor(model, context.device), _batch_size(model, context)
    batch, times = next(context.data.train.batches(size, device=context.device)), []
    for _ in range(4):  # the first calls prepare kernels and fault memory in
        start = time.monotonic()
        map_leaves(lambda output: output is None or output.cpu(), predict(batch))
        times.append(time.monotonic() - start)
    return min(times) / len(batch)


class Probe:
    """Compares models on samples that no repair learns from."""

    def __init__(self, dense: Model, context: Context, wanted: int) -> None:
        self._context, self._task = context, task_of(context.data.card)
        ends = [*dense.graph.inputs, *(output.name for output in dense.graph.outputs)]
        floats = sum(x.numel() for x in leaves([dense.shapes.values[name] for name in ends]))
        count = max(_FEWEST, min(wanted, _MOST, _MOST_FLOATS * SHAPE_BATCH // floats))
        self.split, self.learnable = _set_aside(context, count)
        """How many training samples a repair may take, in the order of the job's seed."""
        # A model may know these by heart, so they are moved and mirrored. They are not zoomed,
        # which would flatter a lower resolution.
        batches = self.split.batches(
            _batch_size(dense, context), seed=context.seed, augment=Augmentation(area=1)
        )
        self._batches: list[Batch] = [replace(batch, labels=None) for batch in batches]
        self._outputs = WeakKeyDictionary[Model, list[Any]]()

    def divergence(self, model: Model, reference: Model) -> float:
        return self._mean(self._run(model), self._run(reference))

    def with_best_gain(self, model: Model, reference: Model) -> Model:
        """The model with its last linear scaled to match `reference`: a fitted temperature.

        A smaller map changes what pooling gives, and least squares shrinks what it fits. Either
        makes a divergence that costs no accuracy, and that would mislead the search.
        """
        graph = model.graph
        head = graph.by_name.get(graph.outputs[0].name)
        if len(graph.outputs) > 1 or head is None or head.kind != "linear":
            return model
        scaled = [ref for ref in (head["weight"], head["bias"]) if ref is not None]
        if not all(map(graph.is_private, scaled)):
            return model
        ours, theirs = self._run(model), self._run(reference)

        def times(gain: float) -> list[Any]:
            return map_leaves(lambda output: None if output is None else output * gain, ours)

        gain = float(min(_GAINS, key=lambda gain: self._mean(times(gain), theirs)))
        if not self._mean(times(gain), theirs) < 0.97 * self._mean(ours, theirs):
            return model
        tensors = {n: t * gain if Stored(n) in scaled else t for n, t in model.tensors().items()}
        tempered = Model(graph, tensors, model.card, model.masks, model.origin)
        self._outputs[tempered] = times(gain)
        return tempered

    def _run(self, model: Model) -> list[Any]:
        if model not in self._outputs:
            predict, outputs = Predictor(as_delivered(model), self._context.device), list[Any]()
            for batch in self._batches:
                self._context.reporter.progress("comparing", len(outputs) / len(self._batches))
                outputs.append(map_leaves(lambda x: x if x is None else x.cpu(), predict(batch)))
            self._outputs[model] = outputs
        return self._outputs[model]

    def _mean(self, outputs: list[Any], references: list[Any]) -> float:
        """The square of the mean root, since a plain mean is ruled by a few samples."""
        each: list[Tensor] = list(map(self._task.divergence, outputs, references, self._batches))
        return float(torch.cat(each).clamp(min=0).sqrt().mean().square().nan_to_num(1e30, 1e30))


def _batch_size(model: Model, context: Context) -> int:
    room = 2**17 if context.device.type == "cpu" else 2**21
    return max(2, min(128, room // positions(model.card)))


def _set_aside(context: Context, count: int) -> tuple[Split, int]:
    """The holdout, or where that is too small, the training samples that a subset takes last."""
    train, holdout = context.data.train, context.data.holdout
    if len(holdout) >= (spare := min(count, len(train) // 5)):
        return holdout.subset(count, context.seed), len(train)
    learnt = train.subset(len(train) - spare, context.seed)
    held = np.setdiff1d(train.indices, learnt.indices)
    return replace(train, name=f"{train.name} (held out)", indices=held), len(learnt)
