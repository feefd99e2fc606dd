"""What every kind of cut offers: a ladder of levels, and a model for each.

A level is the share of the cost that a cut leaves by its own rough estimate. What it really saves
and loses is found by trying.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from secateur.compress.meter import Meter
from secateur.compress.probe import Probe
from secateur.context import Context
from secateur.model.module import Model
from secateur.profiling.profiler import Profiler
from secateur.quantize.quantizer import sketch
from secateur.spec.compression import Compress
from secateur.spec.patterns import matches
from secateur.spec.runtimes import Precision


@dataclass(frozen=True)
class Effort:
    """What a repair may spend."""

    images: int
    passes: int = 0
    repair: bool = True
    """A model can do without a block's repair, though not without a layer's."""

    @property
    def options(self) -> dict[str, Any]:
        return {"images": self.images, "passes": self.passes}


@dataclass
class Setting:
    """What the cuts of one search share."""

    dense: Model
    step: Compress
    context: Context
    meter: Meter
    probe: Probe
    float_layers: Sequence[str] = field(default_factory=tuple)
    """Those that int8 spares."""
    precision: Precision = "int8"
    """What the kind `int8` stands for, which a limit on size may make fewer or more bits."""

    def quantized_sketch(self, model: Model) -> Model:
        return sketch(model, self.precision, self.context.bench.target)

    @cached_property
    def align(self) -> int:
        measured = self.step.budget is None or bool(self.step.budget.metrics)
        return Profiler(self.dense, self.context).align(self.step.align, measured=measured)

    def scope(self, layers: Iterable[str]) -> dict[str, Any]:
        """`include` and `exclude`, less the patterns whose layers an earlier cut has dropped."""
        names, include = list(layers), self.step.include

        def matching(patterns: Iterable[str]) -> tuple[str, ...]:
            return tuple(p for p in patterns if any(matches(name, p) for name in names))

        return {"include": include and matching(include), "exclude": matching(self.step.exclude)}


class Cut(ABC):
    """One kind of cut on one model. Making it is quick, and may raise InapplicableError."""

    recipe: ClassVar[str]
    """Its name in a candidate's recipe."""
    repairs: ClassVar[bool] = False
    """Whether it collects statistics and reconstructs, which takes most of a search's time."""

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        self.model, self.setting, self.effort = model, setting, effort

    @property
    @abstractmethod
    def levels(self) -> Sequence[float]:
        """The mildest first."""

    @abstractmethod
    def sketch(self, level: float) -> Model:
        """A model that costs what the level's does. It may share tensors, or be unrepaired."""

    @abstractmethod
    def describe(self, level: float) -> str: ...

    def build(self, level: float) -> Model:
        return deepcopy(self.sketch(level))

    def smallest(self) -> Model:
        """A sketch of the deepest level, made with no statistics."""
        return self.sketch(self.levels[-1])

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        """About the MACs that it takes to build, statistics included."""
        return 0

    def nearest(self, level: float) -> float:
        return min(self.levels, key=lambda offered: abs(np.log(offered / level)))
