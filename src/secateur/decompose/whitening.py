"""Whitening a weight, so that its plain squared error is the loss that the error causes.

A change D costs about tr(G D H Dᵀ), as in pruning. With H taken as a product over the input
channels and each axis of the kernel, every axis of the weight has a covariance of its own, and
multiplying each by its root leaves an ordinary low-rank problem. SVD-LLM (Wang et al., 2024)
whitens by the inputs alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from secateur.decompose.forms import FactorableLayer
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.regression import sample_rows
from secateur.reconstruct.statistics import Observation, observe_layers

_WIDEST = 4096  # of a longer axis only the variances are kept
_ROWS = 2**15
_DAMPING = 0.02
_DAMPING_FOR_FEW_IMAGES = 0.5  # of the outputs, for each one per image


@dataclass(frozen=True)
class Whitening:
    roots: Sequence[Tensor]
    """For each axis of the weight, R with RᵀR its covariance: triangular, or just a diagonal."""

    @classmethod
    def plain(cls, weight: Tensor) -> "Whitening":
        """Without data, harm is the relative error of the weight."""
        roots = [torch.ones(size) for size in weight.shape]
        return cls([roots[0] / weight.norm().clamp(min=1e-20), *roots[1:]])

    def apply(self, weight: Tensor) -> Tensor:
        for axis, root in enumerate(self.roots):
            rows = weight.movedim(axis, -1)
            weight = (rows * root if root.ndim == 1 else rows @ root.T).movedim(-1, axis)
        return weight

    def undo(self, tensor: Tensor, axis: int, at: int) -> Tensor:
        """For one axis of the weight, which is axis `at` of `tensor`."""
        root, rows = self.roots[axis], tensor.movedim(at, 0)
        flat = rows.reshape(len(rows), -1)
        if root.ndim == 1:
            flat = flat / root[:, None]
        else:
            flat = torch.linalg.solve_triangular(root, flat, upper=True)
        return flat.reshape(rows.shape).movedim(0, at)


class _Covariances:
    """Accumulates the covariance of each axis of one layer's weight."""

    def __init__(self, layer: FactorableLayer, images: int, random: torch.Generator) -> None:
        self._layer, self._images, self._random = layer, images, random
        self._moments: dict[int, Tensor] = {}  # sums of products, by the weight's axis
        self._values = 0

    def __call__(self, seen: Observation) -> None:
        gradients = seen.layer.rows(seen.gradient)
        available = len(gradients) if seen.real is None else int(seen.real.sum())
        at = sample_rows(len(gradients), ceil(_ROWS * seen.share), self._random, seen.real)
        self._add(0, gradients[at] * (available / max(1, len(at)) / self._images) ** 0.5)
        patches = seen.patches(at[:: max(1, len(self._layer.sizes) * 2)])  # each holds many taps
        patches = patches[0].mT.reshape(-1, *self._layer.shape[1:])  # (rows, inputs, *kernel)
        if seen.centred and len(patches) > 8:
            patches = patches - patches.mean(0)
        for axis in range(1, patches.ndim):
            self._add(axis, patches.movedim(axis, -1).flatten(0, -2))
        self._values += patches.numel()

    def _add(self, axis: int, rows: Tensor) -> None:
        moment = rows.T @ rows if rows.shape[1] <= _WIDEST else rows.square().sum(0)
        self._moments[axis] = moment + self._moments.get(axis, 0)

    def whitening(self) -> Whitening:
        roots = []
        for axis, size in enumerate(self._layer.shape):
            moment = self._moments.get(axis, torch.zeros(size)).cpu().double()
            variance = moment if moment.ndim == 1 else moment.diagonal()
            # One image's gradients all point much the same way, so few images miss directions.
            scarce = _DAMPING_FOR_FEW_IMAGES * size / self._images if axis == 0 else 0
            variance += (_DAMPING + scarce) * variance.mean() + 1e-24
            # The gradients and the channels carry the scale; the kernel's axes only correlate.
            moment /= (1.0, self._values / size or 1.0, variance.mean().item())[min(axis, 2)]
            root = moment.sqrt() if moment.ndim == 1 else torch.linalg.cholesky(moment, upper=True)
            roots.append(root.float())
        return Whitening(roots)


def measure_whitening(
    model: Model,
    layers: Sequence[FactorableLayer],
    calibration: Calibration,
    progress: Callable[[float], None],
) -> dict[FactorableLayer, Whitening]:
    """Each layer draws its own random numbers, so its statistics are the same in any company."""
    moments = {
        layer: _Covariances(layer, len(calibration), calibration.generator()) for layer in layers
    }
    observers = [(layer.reader, observer) for layer, observer in moments.items()]
    observe_layers(model, observers, calibration, calibration.generator(), progress)
    return {layer: observer.whitening() for layer, observer in moments.items()}
