"""How far apart two sets of weight gradients are (Zhao, Mopuri and Bilen, 2021, section 2.3)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from secateur.spec.condensation import Distance

_EPSILON = 1e-6


def layerwise(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """One minus the cosine, summed over each output unit of each weight. Vectors are skipped."""
    pairs = zip(synthetic, real, strict=True)
    units = [_angle(ours.flatten(1), theirs.flatten(1)) for ours, theirs in pairs if ours.ndim > 1]
    return torch.cat(units).sum()


def squared_error(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """Summed over all the gradients."""
    return (_joined(synthetic) - _joined(real)).square().sum()


def cosine(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """One minus the cosine of all the gradients joined."""
    return _angle(_joined(synthetic), _joined(real))


def _angle(one: Tensor, other: Tensor) -> Tensor:
    """One minus the cosine along the last axis."""
    return 1 - (one * other).sum(-1) / (one.norm(dim=-1) * other.norm(dim=-1) + _EPSILON)


def _joined(gradients: Sequence[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients])


DISTANCES: dict[Distance, Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]] = {
    "layerwise": layerwise,
    "mse": squared_error,
    "cosine": cosine,
}
