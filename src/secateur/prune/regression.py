"""Ridge regression on sampled patches, in bounded memory."""


import torch
from torch import Tensor

RIDGE = 0.01
"""As a share of the inputs' variance."""
FEW = 0.1
OWN = 0.0

MOST_COLUMNS = 4608
"""Wider layers are solved in ranges of their inputs. This is a 3x3 convolution of 512."""

_ROWS_PER_COLUMN = 32
_MOST_FLOATS = 2**27
_CONJUGATE_STEPS = 25


def wanted_rows(matrix: Tensor, *, scoring: bool = False) -> int:
    """How many patches to sample for a weight of shape (groups, outputs, taps, inputs)."""
    groups, _, taps, inputs = matrix.shape
    rows = max(_ROWS_PER_COLUMN * taps * inputs, 2**14 // groups)
    # Ranking channels needs less precision than solving for their weights.
    return min(rows, _MOST_FLOATS // (groups * taps * inputs)) // (2 if scoring else 1)


def sample_rows(available: int, count: int, generator: torch.Generator) -> Tensor:
    """About evenly spread, which covers every image and keeps memory access in order."""
    if count >= available:
        return torch.arange(available, device=generator.device)
    edges = torch.arange(count + 1, device=generator.device) * available // count
    jitter = torch.rand(count, generator=generator, device=generator.device)
    return edges[:-1] + (jitter * edges.diff()).long()


def input_ranges(matrix: Tensor) -> list[slice]:
    _, _, taps, inputs = matrix.shape
    width = max(1, MOST_COLUMNS // taps)
    return [slice(start, start + width) for start in range(0, inputs, width)]


def damped(moment: Tensor, mean: Tensor | None, rows: int) -> Tensor:
    """The Cholesky factor of a second moment with a ridge, centred if `mean` is given.

    `moment` is (groups, columns, columns) and is overwritten. The ridge grows as rows run short.
    """
    rounding = 1e-5 * moment.diagonal(0, 1, 2) + 1e-20
    if mean is not None:
        moment.baddbmm_(mean.mT, mean, alpha=-1)
    variance = moment.diagonal(0, 1, 2)
    ridge = (RIDGE + FEW * moment.shape[1] / rows) * (
        OWN * variance + (1 - OWN) * variance.mean(1, keepdim=True)
    ).clamp(min=0)
    variance += ridge + rounding
    return torch.linalg.cholesky(moment)


def regress(
    patches: Tensor, errors: Tensor, *, intercept: bool, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The change of weights, and of the intercept, that best explains `errors`.

    `patches` is (groups, rows, taps, inputs) and `errors` is (groups, rows, outputs); both are
    overwritten. The change, like `mask`, is (groups, outputs, taps, inputs).
    """
    groups, rows, taps, inputs = patches.shape
    change = patches.new_zeros(groups, errors.shape[2], taps, inputs)
    offset = errors.mean(1) * intercept  # (groups, outputs)
    errors -= offset[:, None]
    # Each range explains what the ranges before it have left.
    for place, part in enumerate(ranges := input_ranges(change), 1):
        x = patches[..., part].flatten(2)  # (groups, rows, columns)
        mean = x.mean(1, keepdim=True) * intercept
        x -= mean
        factor, target = damped(x.mT @ x / rows, None, rows), x.mT @ errors / rows
        if mask is None:
            solution = torch.cholesky_solve(target, factor)  # (groups, columns, outputs)
        else:
            solution = _solve_masked(factor @ factor.mT, target, mask[..., part].flatten(2).mT)
        change[..., part] = solution.mT.unflatten(2, (taps, -1))
        offset -= (mean @ solution)[:, 0]
        if place < len(ranges):
            errors.baddbmm_(x, solution, alpha=-1)
    return change, offset.flatten()


def _solve_masked(moment: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Conjugate gradients for all outputs at once, each over its own free weights."""
    solution, residual = torch.zeros_like(target), target * mask
    direction, norm = residual, residual.square().sum(1, keepdim=True)
    for _ in range(_CONJUGATE_STEPS):
        image = (moment @ direction) * mask
        step = norm / (direction * image).sum(1, keepdim=True).clamp(min=1e-30)
        solution, residual = solution + step * direction, residual - step * image
        previous, norm = norm, residual.square().sum(1, keepdim=True)
        direction = residual + norm / previous.clamp(min=1e-30) * direction
    return solution
