"""Rounding a matrix onto a grid, so that the columns still to come make up for those before.

GPTQ (Frantar et al., 2023), with the busiest columns first and in the form that needs one Cholesky
factor (LDLQ; Chee et al., 2023). Each block's step is fixed beforehand, so that the order of the
columns leaves no trace in the file.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from secateur.language.grids import Grid, Rounded

_PANEL = 64  # columns that are rounded between two products of matrices
_ROWS = 4096
_CACHED_WEIGHTS = 2**17  # whose steps are searched at once
_SHRINKAGE = 0.5  # toward the diagonal, where there are as many tokens as columns


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).mT)


@dataclass(frozen=True)
class Hessian:
    """The sum of x xᵀ over a matrix's inputs, factored."""

    order: Tensor
    """The columns, by rising activity."""
    factor: Tensor
    """The lower Cholesky factor, in that order."""

    @classmethod
    def of(cls, products: Tensor, tokens: int) -> "Hessian":
        """Drawn toward its diagonal, the more so the fewer tokens it was estimated from.

        Only the lower triangle of `products` is read.
        """
        order = products.diagonal().argsort(stable=True)
        damped = mirrored(products)[order][:, order]
        diagonal = damped.diagonal()
        diagonal *= 1.01 + _SHRINKAGE * len(order) / tokens
        diagonal += 0.01 * diagonal.median() + 1e-6 * diagonal.mean() + 1e-20
        return cls(order, torch.linalg.cholesky(damped))

    @cached_property
    def places(self) -> Tensor:
        return self.order.argsort()

    @property
    def pivots(self) -> Tensor:
        """What a unit of squared error in each column costs, once others have made up for it."""
        return self.factor.diagonal().square()[self.places]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times its inverse."""
        return torch.cholesky_solve(rows.T[self.order], self.factor)[self.places].T


def round_matrix(weight: Tensor, grid: Grid, hessian: Hessian | Tensor) -> Rounded:
    """With only each column's importance in place of a Hessian, to the nearest levels."""
    importance = hessian.pivots if isinstance(hessian, Hessian) else hessian
    packed = []
    for rows in weight.split(_ROWS):
        rows = rows.to(importance)
        parts = rows.split(max(1, _CACHED_WEIGHTS // rows.shape[1]))
        steps, bases = (
            type(each[0])(*map(torch.cat, zip(*each, strict=True)))
            for each in zip(*(grid.fit(part, importance) for part in parts), strict=True)
        )
        step, base = (
            each.per_block().view(len(rows), -1).repeat_interleave(grid.block, 1)
            for each in (steps, bases)
        )
        if isinstance(hessian, Hessian):
            levels = _compensated(rows - base, step, grid, hessian)
        else:
            levels = grid.nearest(((rows - base) / step).nan_to_num_(0))
        packed.append(grid.pack(levels, steps, bases))
    return Rounded(grid.name, torch.cat(packed))


def _compensated(rows: Tensor, step: Tensor, grid: Grid, hessian: Hessian) -> Tensor:
    weights, steps = rows.T[hessian.order], step.T[hessian.order]  # (columns, rows)
    inverses = steps.reciprocal().nan_to_num_(0, 0, 0)
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    for end in range(len(weights), 0, -_PANEL):
        start = max(0, end - _PANEL)
        feedback = (hessian.factor[start:, start:end] / hessian.factor.diagonal()[start:end]).T
        aims = weights[start:end].addmm(feedback[:, end - start :], errors[end:])
        near = feedback[:, : end - start].contiguous()
        for at in reversed(range(start, end)):
            aim = aims[at - start].addmv_(
                errors[at + 1 : end].T, near[at - start, at - start + 1 :]
            )
            levels[at] = level = grid.nearest(aim.mul_(inverses[at]))
            torch.addcmul(weights[at], level, steps[at], value=-1, out=errors[at])
    return levels[hessian.places].T
