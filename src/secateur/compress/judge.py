"""Measuring what a model has lost: its divergence on the probe, and its drop in score."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from secateur.context import Context
from secateur.cost.macs import count_macs
from secateur.data.split import Split
from secateur.evaluation.paired import PairedEvaluator
from secateur.evaluation.probe import Probe
from secateur.model.graph import leaves
from secateur.model.module import SHAPE_BATCH, Model
from secateur.spec.compression import Compress
from secateur.spec.trials import Score

# The samples depend on the model and not on `minutes`, so that a search can go on with more.
_PROBE_MACS, _JUDGING_MACS = 3e11, 1.5e12  # of one pass of the input model, on a CPU
_GPU_FACTOR = 30
_FEWEST_PROBED, _MOST_PROBED, _FEWEST_JUDGED = 48, 1024, 256
_MOST_FLOATS = 2**26  # of the probe's samples and one model's outputs, which stay in memory


class Judge:
    def __init__(self, dense: Model, step: Compress, context: Context) -> None:
        self._dense, self._step, self._context = dense, step, context
        ends = [*dense.graph.inputs, *(output.name for output in dense.graph.outputs)]
        floats = sum(x.numel() for x in leaves([dense.shapes.values[name] for name in ends]))
        most = min(self._samples(_PROBE_MACS), _MOST_PROBED, _MOST_FLOATS * SHAPE_BATCH // floats)
        split, self.learnable = set_aside_for_probe(context, max(_FEWEST_PROBED, most))
        """How many training samples may be learnt from, in the order of the job's seed."""
        self.probe = Probe(split, context)
        self.confidence = step.confidence or 0.95
        self.split = self._scored_split()

    @property
    def samples(self) -> int:
        """That a model is run on, to be compared and scored."""
        return len(self.probe.split) + len(self.split)

    @property
    def scoring(self) -> str:
        """What the scores hold for."""
        metric = self.split.objective.metric
        name = getattr(metric, "__qualname__", metric)
        return f"{len(self.split)} of {self.split.name}, by {name}, at {self.confidence}"

    def compare(self, model: Model) -> dict[str, Any]:
        """A trial's `divergence` and `expected_drop`."""
        probe, outputs = self.probe, self.probe.outputs(model)
        return {
            "divergence": probe.divergence(outputs, self._reference),
            "expected_drop": probe.expected_drop(outputs, self._reference),
        }

    def score(self, model: Model) -> Score:
        return self.evaluator.compare(model)

    @cached_property
    def _reference(self) -> list[Any]:
        return self.probe.outputs(self._dense)

    @cached_property
    def evaluator(self) -> PairedEvaluator:
        return PairedEvaluator(self._dense, self.split, self.confidence, self._context)

    def _samples(self, macs: float) -> int:
        factor = _GPU_FACTOR if self._context.device.type == "cuda" else 1
        return int(factor * macs / max(1, count_macs(self._dense)))

    def _scored_split(self) -> Split:
        """With a budget the scores steer nothing, so they may be the report's, if that is small."""
        context, report = self._context, self._context.data.report
        if self._step.budget is not None:
            own = self.probe.split
            if len(report) <= self._samples(_PROBE_MACS) // 2:
                return report
            return own if own.labelled >= report.labelled else report.subset(len(own), context.seed)
        count = max(_FEWEST_JUDGED, self._samples(_JUDGING_MACS))
        return (context.unseen or report).subset(count, context.seed)


def set_aside_for_probe(context: Context, count: int) -> tuple[Split, int]:
    """The holdout, or where that is too small, the training samples that a subset takes last.

    With them comes the count of the training samples that are left.
    """
    train, holdout = context.data.train, context.data.holdout
    if len(holdout) >= (spare := min(count, len(train) // 5)):
        return holdout.subset(count, context.seed), len(train)
    learnt = train.subset(len(train) - spare, context.seed)
    held = np.setdiff1d(train.indices, learnt.indices)
    return replace(train.of(held), name=f"{train.name} (held out)"), len(learnt)
