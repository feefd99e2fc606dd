"""The task of a model whose outputs mean nothing known: keep each of them, on its own scale."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.model.module import Model
from secateur.tasks.base import (
    DISPARITY,
    MOST_COLUMNS,
    Task,
    column_axis,
    flatten,
    floats,
    real_values,
)
from secateur.tasks.metric import Metric, Rows

_RUINED = 1e6  # the error of outputs that are not finite


class AnyOutputs(Task):
    decisions = ("argmax", "threshold", "other")

    @classmethod
    def fits(cls, model: Model) -> bool:
        return True

    def metric(self) -> Metric:
        return Fidelity(by_column=True)

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return torch.cat([values for values, _ in flatten(output, batch)], 1)


class Fidelity(Metric):
    """One less the worst output's RMS error, over the standard deviation of the reference's.

    With `by_column`, a column on a far smaller scale than the rest counts as an output too.
    """

    name = "fidelity"
    needs_labels = False

    def __init__(self, *, by_column: bool = False) -> None:
        super().__init__()
        self._by_column = by_column
        self._columns: list[tuple[int, int]] = []
        self._wholes: list[int] = []  # for each part, the place of the output that it belongs to

    def statistics(self, output: Any, batch: Batch) -> Tensor:
        """(N, parts, 4): the count, the reference's sum and squares, and the squared error."""
        assert batch.labels is not None
        outputs, parts, self._wholes = list(floats(output, batch)), list[Tensor](), []
        references = batch.labels.split([each[0].numel() for each in outputs], 1)
        # Settled by the first batch, since the others may be of other lengths.
        self._columns = self._columns or [self._columns_of(each, batch) for each in outputs]
        for ours, flat, (axis, count) in zip(outputs, references, self._columns, strict=True):
            theirs, real = flat.reshape(ours.shape), real_values(ours, batch).expand_as(ours)
            error = (ours - theirs).where(real > 0, 0).square()
            terms = real, theirs, theirs.double().square(), error
            if ours.shape[axis] == count:
                columns = _sums([x.movedim(axis, 1) for x in terms])
                parts += [columns.sum(1, keepdim=True), columns]
            else:
                whole = _sums([x[:, None] for x in terms])
                parts += [whole, whole.new_zeros(len(whole), count, len(terms))]
            self._wholes += [len(self._wholes)] * (1 + count)
        return torch.cat(parts, 1)

    def _columns_of(self, output: Tensor, batch: Batch) -> tuple[int, int]:
        """The axis of its columns, and their count. Tokens are none."""
        axis = column_axis(output.shape) if self._by_column else None
        if axis == 1 and batch.mask is not None and output.shape[1] == batch.mask.shape[1]:
            axis = 2 if output.ndim == 3 and 1 < output.shape[2] <= MOST_COLUMNS else None
        return (1, 0) if axis is None else (axis, output.shape[axis])

    def score_of(self, rows: Rows) -> float:
        count, total, squares, errors = rows.sum(0).T
        count = count.clip(min=1)
        variance = np.maximum(
            squares / count - (total / count) ** 2, 1e-12 * squares / count + 1e-24
        )
        whole = variance[self._wholes]
        apart = (DISPARITY * variance < whole) & (variance > 1e-10 * whole)
        counted = apart | (np.arange(len(whole)) == self._wholes)
        errors = np.nan_to_num(np.sqrt(errors / count / variance), nan=_RUINED, posinf=_RUINED)
        return 1 - float(errors[counted].max())


def _sums(terms: list[Tensor]) -> Tensor:
    """Several of (N, parts, ...) to (N, parts, terms)."""
    return torch.stack([x.reshape(*x.shape[:2], -1).sum(2, dtype=torch.float64) for x in terms], 2)
