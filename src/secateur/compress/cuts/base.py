"""What every kind of cut offers: a ladder of levels, and for each a step and a sketch.

A level is the share of the cost that a cut leaves by its own rough estimate. What it really saves
and loses is found by trying.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from secateur.channels.profiler import Profiler
from secateur.compress.meter import Meter
from secateur.context import Context
from secateur.evaluation.inference import Predictor
from secateur.evaluation.probe import probing_batch
from secateur.model.graph import map_leaves
from secateur.model.module import Model
from secateur.prune.resizing import InapplicableError
from secateur.reconstruct.calibration import usual_images
from secateur.spec.compression import Compress
from secateur.spec.patterns import matches
from secateur.spec.trials import Design

REFINING_PASSES = 2
_GPU_IMAGES = 1024


@dataclass
class CutContext:
    """What the cuts of one search share."""

    dense: Model
    step: Compress
    context: Context
    meter: Meter
    learnable: int
    """How many training samples may be learnt from, in the order of the job's seed."""

    @cached_property
    def images(self) -> int:
        """For each repair. It is the same for all, so that they can share statistics."""
        usual = _GPU_IMAGES if self.context.device.type == "cuda" else usual_images(self.dense)
        return min(self.step.images or usual, self.learnable)

    @cached_property
    def align(self) -> int:
        measured = self.step.budget is None or bool(self.step.budget.metrics)
        return Profiler(self.dense, self.context).align(self.step.align, measured=measured)

    @cached_property
    def seconds_per_sample(self) -> float:
        """What a pass of the input model takes, by the wall clock, on the device that computes."""
        context, predict = self.context, Predictor(self.dense, self.context.device)
        size = probing_batch(self.dense.card, context.device)
        sample = context.data.train.typical(size)
        batch, times = next(sample.batches(size, device=context.device)), []
        for _ in range(3):  # the first calls prepare kernels and fault memory in
            start = time.monotonic()
            map_leaves(lambda output: output is None or output.cpu(), predict(batch))
            times.append(time.monotonic() - start)
        return min(times) / len(batch)

    def scope(self, layers: Iterable[str]) -> dict[str, Any]:
        """`include` and `exclude`, less the patterns whose layers an earlier cut has dropped."""
        names, include = list(layers), self.step.include

        def matching(patterns: Iterable[str]) -> tuple[str, ...]:
            return tuple(p for p in patterns if any(matches(name, p) for name in names))

        return {"include": include and matching(include), "exclude": matching(self.step.exclude)}


class Ladder(ABC):
    """One kind of cut on one model. Making it is quick, and may raise InapplicableError."""

    in_config: ClassVar[bool] = False
    """Whether a config of sizes can state this kind of cut."""

    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        if (target := shared.context.bench.target).from_config and not self.in_config:
            raise InapplicableError(f"{target.runtime} cannot load such a model")
        self.model, self.shared, self.design = model, shared, design
        self.repair = {"images": shared.images, "passes": REFINING_PASSES * design.refined}
        """The options of a step that repairs."""

    @property
    @abstractmethod
    def levels(self) -> Sequence[float]:
        """The mildest first."""

    @abstractmethod
    def step(self, level: float) -> dict[str, Any]:
        """The ordinary step that makes this cut, as it stands in a plan."""

    @abstractmethod
    def sketch(self, level: float) -> Model:
        """A model that costs what the step's will. It may share tensors, or be unrepaired."""

    def smallest(self) -> Model:
        """A sketch of the deepest level, made with no statistics."""
        return self.sketch(self.levels[-1])

    @staticmethod
    def work(model: Model, images: int) -> float:
        """About the MACs that it takes to build, statistics included."""
        return 0

    def nearest(self, level: float) -> float:
        return min(self.levels, key=lambda offered: abs(np.log(offered / level)))
