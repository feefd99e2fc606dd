"""The user's own choice of metric and loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Objective:
    """What is left out is the task's own."""

    metric: str | Callable[[Any, Any], float] | None = None
    """A name, or a function of a whole split's outputs and labels where higher is better."""
    loss: Callable[[Any, Any], Any] | None = None
    """A function of a batch's outputs and labels that gives their mean loss."""

    @property
    def has_function(self) -> bool:
        """Whether the user's code reads the labels, so that they need not suit the task."""
        return callable(self.metric) or self.loss is not None
