"""SVD, Tucker-2 (Kim et al., 2016) and CP (Lebedev et al., 2015), here of a whitened weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import tensorly
import torch
from tensorly import tenalg
from tensorly.decomposition import parafac, partial_tucker
from torch import Tensor

from secateur.decompose.forms import FactorableLayer
from secateur.decompose.whitening import Whitening

_EXACT_SIDE = 1024  # a larger matrix takes a randomised SVD
_TUCKER_ROUNDS, _CP_ROUNDS = 5, 100


def factorise(
    layer: FactorableLayer, weight: Tensor, whitening: Whitening, ranks: Sequence[int], seed: int
) -> tuple[list[Tensor], float]:
    """The weights of `layer.factors(ranks)`, and their relative error in whitened coordinates."""
    white = whitening.apply(weight)
    if (norm := white.norm()) == 0:
        return [weight.new_zeros(layer.weight_shape(f)) for f in layer.factors(ranks)], 0.0
    method = {"svd": _svd, "tucker": _tucker, "cp": _cp}[layer.method]
    with tensorly.backend_context("numpy", local_threadsafe=True):
        weights, error = method((white / norm).contiguous(), whitening, ranks, seed)
    weights[-1] = weights[-1] * norm
    factors = layer.factors(ranks)
    weights = [w.reshape(layer.weight_shape(f)) for w, f in zip(weights, factors, strict=True)]
    # Normalise each filter, as in a fresh layer, so that one learning rate suits all factors.
    for place, following in enumerate(factors[1:]):
        length = torch.linalg.vector_norm(
            weights[place], dim=(*range(1, weight.ndim),), keepdim=True
        )
        length = length.clamp(min=1e-12)
        weights[place] = weights[place] / length
        weights[place + 1] = weights[place + 1] * length.movedim(0, int(not following.depthwise))
    return [w.contiguous() for w in weights], float(np.sqrt(max(error, 0)))


def _svd(
    white: Tensor, whitening: Whitening, ranks: Sequence[int], seed: int
) -> tuple[list[Tensor], float]:
    left, values, right = _truncated_svd(white.flatten(1), ranks[0], seed)
    first = right.reshape(-1, *white.shape[1:])
    for axis in range(1, white.ndim):
        first = whitening.undo(first, axis, axis)
    return [first, whitening.undo(left * values, 0, 0)], 1 - float(values.square().sum())


def _tucker(
    white: Tensor, whitening: Whitening, ranks: Sequence[int], seed: int
) -> tuple[list[Tensor], float]:
    (core, factors), _ = partial_tucker(
        white.numpy(), ranks[::-1], modes=[0, 1], n_iter_max=_TUCKER_ROUNDS, random_state=seed
    )
    core, outputs, inputs = (torch.tensor(array).float() for array in (core, *factors))
    error = 1 - float(core.square().sum())
    for axis in range(2, white.ndim):
        core = whitening.undo(core, axis, axis)
    return [whitening.undo(inputs, 1, 0).T, core, whitening.undo(outputs, 0, 0)], error


def _cp(
    white: Tensor, whitening: Whitening, ranks: Sequence[int], seed: int
) -> tuple[list[Tensor], float]:
    (rank,), random = ranks, np.random.default_rng(seed)
    start = [random.standard_normal((size, rank)) / size**0.5 for size in white.shape]
    for axis in (0, 1):
        left, _, _ = _truncated_svd(white.movedim(axis, 0).flatten(1), rank, seed)
        start[axis][:, : left.shape[1]] = left
    # The ridge keeps components from growing huge and cancelling, which would ruin training.
    with _low_memory_mttkrp():
        _, found = parafac(
            white.double().numpy(),
            rank,
            init=(None, start),
            n_iter_max=_CP_ROUNDS,
            l2_reg=1e-3 * rank ** (1 / white.ndim - 1),
            tol=1e-5,
        )
    rebuilt = _mttkrp(white.double().numpy(), (None, found), 0)
    square = reduce(np.multiply, (factor.T @ factor for factor in found)).sum()
    outputs, *rest = (whitening.undo(torch.tensor(f).float(), a, 0) for a, f in enumerate(found))
    return [*(factor.T for factor in rest), outputs], 1 - 2 * np.vdot(rebuilt, found[0]) + square


def _truncated_svd(matrix: Tensor, rank: int, seed: int) -> list[Tensor]:
    """A truncated SVD. A full one has square factors, which can exhaust the memory."""
    exact = min(matrix.shape) <= max(_EXACT_SIDE, 2 * rank)
    parts = tenalg.svd_interface(
        matrix.numpy(),
        method="truncated_svd" if exact else "randomized_svd",
        n_eigenvecs=min(rank, *matrix.shape),
        random_state=seed,
    )
    return [torch.tensor(part.copy()).float() for part in parts]


@contextmanager
def _low_memory_mttkrp() -> Iterator[None]:
    """Swap in our MTTKRP. tensorly's holds outputs x inputs x rank values: gigabytes when wide."""
    name = "unfolding_dot_khatri_rao"
    usual = getattr(tenalg.current_backend(), name)
    tenalg.register_backend_method(name, _mttkrp)
    try:
        yield
    finally:
        tenalg.register_backend_method(name, usual)


def _mttkrp(tensor: Any, cp: Any, mode: int) -> Any:
    """MTTKRP: the tensor contracted with every factor but that of `mode`, as (size, rank)."""
    weights, factors = cp
    channel, rank = int(mode == 0), tensor.ndim
    operands: list[Any] = [np.tensordot(tensor, factors[channel], (channel, 0))]
    operands.append([axis for axis in range(rank + 1) if axis != channel])
    for axis in set(range(rank)) - {mode, channel}:
        operands += [factors[axis], [axis, rank]]
    product = np.einsum(*operands, [mode, rank])
    return product if weights is None else product * weights
