"""The task of a model whose outputs mean nothing known: keep each of them, on its own scale."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.model.module import Model
from secateur.tasks.base import Task, flatten
from secateur.tasks.metric import Metric, Rows


class Outputs(Task):
    @classmethod
    def fits(cls, model: Model) -> bool:
        return True

    def metric(self) -> Metric:
        return Fidelity()

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return torch.cat([values for values, _ in flatten(output, batch)], 1)


class Fidelity(Metric):
    """One less the worst output's RMS error, over the standard deviation of the reference's."""

    name = "fidelity"

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, outputs, 4): the count, the reference's sum and squares, and the squared error."""
        assert batch.labels is not None
        outputs = list(flatten(output, batch))
        references = batch.labels.double().split([values.shape[1] for values, _ in outputs], 1)
        sums = [
            torch.stack([x.sum(1) for x in (real, want, want.square(), (got - want).square())], 1)
            for (got, real), want in zip(outputs, references, strict=True)
        ]
        return torch.stack(sums, 1)

    def score_of(self, rows: Rows) -> float:
        count, total, squares, errors = rows.sum(0).T
        spread = np.maximum(squares - total**2 / count, 1e-24)
        return 1 - float(np.sqrt(errors / spread).max())
