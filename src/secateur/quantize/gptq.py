"""Rounding a weight so that the columns still to come make up for the error of those before.

GPTQ (Frantar et al., 2023), with the busiest columns first and in the form that needs one Cholesky
factor (LDLQ; Chee et al., 2023). It departs in two ways. The Hessian is taken as block-diagonal, so
that the work grows only linearly with a layer's width. And it is centred, since the mean of the
error goes into the bias (Nagel et al., 2019).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.model.quantization import RoundedWeight
from secateur.quantize.statistics import Moments, in_blocks

FOUR_BITS, SEVEN_BITS, EIGHT_BITS = 8, 64, 127
"""The values of `RoundedWeight.limit`."""

_BLOCKS = range(64, 15, -1)  # the 4-bit weights that may share a scale, best first
_SHRINKS = (1.0, 0.93, 0.86, 0.79, 0.72)
_PANEL = 32


@dataclass(frozen=True)
class Rounding:
    weight: RoundedWeight
    shift: Tensor
    """(outputs,): to add to the bias."""
    noise: Tensor
    """(outputs,): the variance that it adds to each."""


def highest_code(limit: int) -> int:
    return limit - (limit == FOUR_BITS)


def round_weight(
    weight: Tensor, limit: int, moments: Moments | None, least_scale: Tensor | float = 0
) -> Rounding:
    """With no moments, to the nearest code. Zeros stay zeros, so masks still hold."""
    rows = weight.flatten(1)
    if limit == FOUR_BITS:
        scales = _block_scales(rows, moments)
    else:
        scales = (rows.abs().amax(1) / limit).clamp(min=1e-12).clamp(min=least_scale)[:, None]
    steps = scales.float().repeat_interleave(rows.shape[1] // scales.shape[1], 1)
    if moments is None:
        codes = (rows / steps).round_().clamp_(-limit, highest_code(limit))
        shift, noise = torch.zeros(len(rows)), (rows - codes * steps).square().sum(1)
    else:
        codes, noise = _compensated(rows, steps, limit, moments)
        errors = (rows - codes * steps).unflatten(0, (len(moments.mean), -1))
        shift = (errors @ moments.mean[..., None]).flatten()
    codes = codes.to(torch.int8).reshape(weight.shape)
    return Rounding(RoundedWeight(codes, scales, limit), shift, noise)


def _block_scales(rows: Tensor, moments: Moments | None) -> Tensor:
    """(outputs, blocks), in float16. At four bits it pays to clip a block's largest weights."""
    width = next((n for n in _BLOCKS if rows.shape[1] % n == 0), rows.shape[1])
    blocks = rows.unflatten(1, (-1, width))
    full = torch.maximum(blocks.amax(2) / highest_code(FOUR_BITS), blocks.amin(2) / -FOUR_BITS)
    candidates = torch.stack([(full * shrink).clamp(1e-7, 6e4).half() for shrink in _SHRINKS])
    if moments is None:
        return candidates[1].clone()
    squares = moments.squares.view(len(moments.mean), 1, -1, width)
    errors = []
    for step in candidates.float()[..., None]:
        codes = (blocks / step).round_().clamp_(-FOUR_BITS, highest_code(FOUR_BITS))
        error = codes.mul_(step).sub_(blocks).square_().unflatten(0, (len(squares), -1))
        errors.append(error.mul_(squares).sum(3).flatten(0, 1))
    return candidates.gather(0, torch.stack(errors, 2).argmin(2)[None])[0]


def _compensated(
    rows: Tensor, steps: Tensor, limit: int, moments: Moments
) -> tuple[Tensor, Tensor]:
    """The codes and each output's noise. All groups and blocks are solved side by side."""
    groups, blocks, width, _ = moments.products.shape
    hessian = _damped_covariance(moments)  # (problems, width, width)
    order = hessian.diagonal(0, 1, 2).argsort(1)[..., None]  # rounded from the last to the first
    hessian = hessian.take_along_dim(order, 1).take_along_dim(order.mT, 2)
    factor = torch.linalg.cholesky(hessian)
    pivots = factor.diagonal(0, 1, 2)[..., None]
    feedback = (factor.mT / pivots).contiguous()

    def arranged(matrix: Tensor, fill: float) -> Tensor:
        """(problems, width, outputs)"""
        split = in_blocks(matrix, fill).view(groups, -1, blocks, width)
        return split.permute(0, 2, 3, 1).flatten(0, 1).take_along_dim(order, 1).contiguous()

    weights, steps = arranged(rows, 0), arranged(steps, 1)
    inverses = (weights != 0) / steps
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    for end in range(width, 0, -_PANEL):
        start = max(0, end - _PANEL)
        aims = weights[:, start:end].baddbmm(feedback[:, start:end, end:], errors[:, end:])
        for at in reversed(range(start, end)):
            code = (aims[:, at - start] * inverses[:, at]).round_()
            codes[:, at] = code.clamp_(-limit, highest_code(limit))
            errors[:, at] = error = weights[:, at].addcmul(code, steps[:, at], value=-1)
            aims[:, : at - start].addcmul_(feedback[:, start:at, at, None], error[:, None])
    noise = (factor.mT @ errors).square().view(groups, blocks * width, -1).sum(1).flatten()
    codes = codes.take_along_dim(order.argsort(1), 1).view(groups, blocks * width, -1)
    return codes.mT.flatten(0, 1)[:, : rows.shape[1]], noise


def _damped_covariance(moments: Moments) -> Tensor:
    """Drawn toward its diagonal, the more so the fewer rows it was estimated from."""
    mean, products = in_blocks(moments.mean).flatten(0, 1), moments.products.flatten(0, 1)
    covariance = products - mean[..., None] * mean[:, None]
    diagonal = covariance.diagonal(0, 1, 2).clamp_(min=0)
    damping = diagonal * (0.01 + 0.3 * mean.shape[1] / moments.rows)
    # The second term outweighs the float32 error of the subtraction above.
    diagonal += damping + 1e-3 * (products.diagonal(0, 1, 2) + diagonal.mean(1, keepdim=True))
    diagonal += 1e-20
    return covariance
