"""Distances between two sets of weight gradients (Zhao, Mopuri and Bilen, 2021, section 2.3)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from secateur.spec.condensation import Distance

_EPSILON = 1e-6


def layerwise(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """One minus the cosine, summed over each output unit of each weight. Vectors are skipped."""
    pairs = zip(synthetic, real, strict=True)
    units = [_cos_distance(s.flatten(1), r.flatten(1)) for s, r in pairs if s.ndim > 1]
    return torch.cat(units).sum()


def squared_error(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """The squared error, summed over all gradients."""
    return (_flat(synthetic) - _flat(real)).square().sum()


def cosine(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """The cosine distance between all gradients, concatenated."""
    return _cos_distance(_flat(synthetic), _flat(real))


def _cos_distance(one: Tensor, other: Tensor) -> Tensor:
    return 1 - (one * other).sum(-1) / (one.norm(dim=-1) * other.norm(dim=-1) + _EPSILON)


def _flat(gradients: Sequence[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients])


DISTANCES: dict[Distance, Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]] = {
    "layerwise": layerwise,
    "mse": squared_error,
    "cosine": cosine,
}
