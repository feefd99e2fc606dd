"""What a runtime has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from secateur.host import cpu_cores, cpu_name
from secateur.model.inputs import Inputs
from secateur.model.module import Model
from secateur.spec.errors import MeterError
from secateur.spec.speed import Target

Call = Callable[[], object]
"""Runs one batch, and returns when the device has finished."""

SharedWidth = frozenset[tuple[str, int]]
"""Axes that one number sets, each by its tensor's key. They can only shrink in proportion."""


@dataclass(frozen=True)
class Runtime(ABC):
    """Runs models the way that a target will. Listed in `spec.runtimes.RUNTIMES`."""

    target: Target

    @property
    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def compile(self, model: Model, *, checked: bool) -> Any:
        """The artifact that is deployed. Unchecked, it only has to be as fast as that."""

    @abstractmethod
    def load(self, artifact: Any, inputs: Inputs) -> Call:
        """A call of the artifact on `inputs`, with all that can be prepared done already."""

    def shared_widths(self, model: Model) -> list[SharedWidth]:
        """For a runtime that is `from_config`: the widths that it can load smaller."""
        return []

    def whole_layers(self, model: Model) -> list[str]:
        """For such a runtime: the modules that it can do without."""
        return []

    def check(self) -> None:
        """Refuse a target that this machine does not have."""
        if self.target.device == "cuda" and not torch.cuda.is_available():
            raise MeterError('target.device: this machine has no CUDA GPU; write "cpu"')
        if (threads := self.target.threads) > (cores := cpu_cores()):
            raise MeterError(
                f"target.threads: this machine has {cores} cores, so it cannot time {threads} "
                "threads; ask for fewer, or supply readings to a `profile` step"
            )

    def timing(self) -> AbstractContextManager[None]:
        """Holds any process-wide setting that the target needs while calls are timed."""
        return nullcontext()

    @property
    def name(self) -> str:
        return f"{self.target.runtime} {self.version}"

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name() if self.target.device == "cuda" else cpu_name()
