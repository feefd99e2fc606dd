"""A metric that the user gives as a function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.model.graph import leaves
from secateur.model.readout import returned
from secateur.spec.errors import InvalidRequestError
from secateur.spec.metrics import METRICS
from secateur.tasks.base import concatenate, map_tensors
from secateur.tasks.metric import Metric, Rows


class UserMetric(Metric):
    """Keeps every output and label, and calls the function on all of them or on a resample."""

    def __init__(self, function: Callable[[Any, Any], float]) -> None:
        super().__init__()
        name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "metric")
        taken = name in METRICS and METRICS[name].reserved
        self.name = f"{name}()" if taken else name  # or it would be read as ours is
        self._function = function
        self._batches: list[Any] = []

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """Each sample's place."""
        self._batches.append(map_tensors(Tensor.cpu, (returned(output), batch.labels)))
        return torch.arange(len(batch)) + self.counted

    @property
    def score(self) -> float:
        try:
            score = self._call(self.rows)
        except Exception as error:  # the user's code may raise anything
            raise InvalidRequestError(
                f"metric: {self.name} raised {type(error).__name__}: {error!s:.200}; it is called "
                "with the model's outputs and the labels, as CPU tensors, and must give one number"
            ) from error
        if not math.isfinite(score) and self._outputs_are_finite():
            raise InvalidRequestError(
                f"metric: {self.name} gave {score}; make it give a finite number"
            )
        return score

    def score_of(self, rows: Rows) -> float:
        try:
            return self._call(rows)
        except Exception:  # as for a resample with one class
            return np.nan

    def _call(self, rows: Rows) -> float:
        self._batches = [concatenate(self._batches)]
        return float(self._function(*map_tensors(lambda x: x[rows], self._batches[0])))

    def _outputs_are_finite(self) -> bool:
        return all(x.isfinite().all() for x in leaves(self._batches[0][0]) if x is not None)
