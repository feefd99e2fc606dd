"""Ridge regression on sampled patches, in bounded memory."""

import torch
from torch import Tensor

from secateur.model.products import gram, product

_RIDGE = 0.01  # as a share of the inputs' mean variance
_RIDGE_FOR_FEW_ROWS = 0.1  # and this much more for each column per row
# A convolution's patches overlap, so on a small map it overfits long before that ratio reaches 1.
_RIDGE_FOR_OVERLAP = 8.0  # for the square of the ratio

MOST_COLUMNS = 4608
"""Wider layers are solved in ranges of their inputs. This is a 3x3 convolution of 512."""

_ROWS_PER_COLUMN = 14
_MOST_FLOATS = 2**27
_CONJUGATE_STEPS = 25
_LEEWAY_ROUNDS = 2


def wanted_rows(matrix: Tensor) -> int:
    """How many patches to sample for a weight of shape (groups, outputs, taps, inputs)."""
    groups, outputs, taps, inputs = matrix.shape
    return _wanted_rows(groups, outputs, taps * inputs)


def regression_macs(groups: int, outputs: int, columns: int, available_rows: float) -> float:
    """About the work of `regress`: the second moment, its factor, and the products with errors."""
    rows = min(available_rows, _wanted_rows(groups, outputs, columns))
    solved = min(columns, MOST_COLUMNS)
    return groups * columns * (0.6 * rows * solved + solved**2 / 3 + 5 * rows * outputs)


def _wanted_rows(groups: int, outputs: int, columns: int) -> int:
    rows = max(_ROWS_PER_COLUMN * columns, 2**14 // groups)
    return min(rows, _MOST_FLOATS // (groups * (columns + outputs)))


def sample_rows(
    available: int, count: int, generator: torch.Generator, real: Tensor | None = None
) -> Tensor:
    """Indices of `real` rows. Evenly spread, which covers every sample in memory order."""
    if real is not None:
        return real.nonzero()[sample_rows(int(real.sum()), count, generator), 0]
    if count >= available:
        return torch.arange(available, device=generator.device)
    edges = torch.arange(count + 1, device=generator.device) * available // count
    jitter = torch.rand(count, generator=generator, device=generator.device)
    return edges[:-1] + (jitter * edges.diff()).long()


def input_ranges(matrix: Tensor) -> list[slice]:
    _, _, taps, inputs = matrix.shape
    width = max(1, MOST_COLUMNS // taps)
    return [slice(start, start + width) for start in range(0, inputs, width)]


def damped_factor(moment: Tensor, rows: int, *, convolves: bool) -> Tensor:
    """The Cholesky factor of a second moment with a ridge. `moment` is overwritten."""
    variance = moment.diagonal(0, 1, 2)
    ratio = moment.shape[1] / rows
    share = _RIDGE + ratio * (
        _RIDGE_FOR_FEW_ROWS + convolves * _RIDGE_FOR_OVERLAP * min(ratio, 0.5)
    )
    variance += share * variance.mean(1, keepdim=True) + 1e-12
    return torch.linalg.cholesky(moment)


def regress(
    patches: Tensor,
    errors: Tensor,
    *,
    intercept: bool,
    convolves: bool = False,
    mask: Tensor | None = None,
    leeway: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The change of weights, and of the intercept, that best explains `errors`.

    `patches` is (groups, rows, taps, inputs) and is overwritten; `errors` is (groups, rows,
    outputs). The change, like `mask`, is (groups, outputs, taps, inputs). `leeway` bounds, from
    below and above, how far each error may be missed at no cost.
    """
    groups, rows, taps, inputs = patches.shape
    change = patches.new_zeros(groups, errors.shape[2], taps, inputs)
    offset = patches.new_zeros(groups, 1, errors.shape[2])
    # Each range explains what the ranges before it have left.
    for part in input_ranges(change):
        x = patches[..., part].flatten(2)  # (groups, rows, columns)
        mean = x.mean(1, keepdim=True) * intercept
        x -= mean
        factor, goal = damped_factor(gram(x).div_(rows), rows, convolves=convolves), errors
        for _ in range(_LEEWAY_ROUNDS if leeway else 1):
            shift, target = goal.mean(1, keepdim=True) * intercept, product(goal.mT, x).mT / rows
            if mask is None:
                solution = torch.cholesky_solve(target, factor)  # (groups, columns, outputs)
            else:
                solution = _solve_masked(factor @ factor.mT, target, mask[..., part].flatten(2).mT)
            miss = product(x, solution).add_(shift - errors)
            goal = miss.clamp(*leeway).add_(errors) if leeway else goal
        change[..., part] = solution.mT.unflatten(2, (taps, -1))
        offset += shift - mean @ solution
        errors = miss.neg_()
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
