"""Whether two forms of a model compute the same thing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from secateur.model.graph import leaves
from secateur.model.inputs import Inputs

TOLERANCE = 1e-3
"""As a share of the largest output. Runtimes sum in other orders, and fold norms into convs."""


def outputs(function: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """The tensors that a model returns, leaving the inputs and the random state as they were."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # some models draw numbers even in eval mode
        output = function(*(tensor.clone() for tensor in inputs))
        return [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]


def difference(expected: list[Tensor], actual: list[Tensor]) -> str | None:
    """How the outputs differ, if by more than rounding."""
    shapes = [[list(tensor.shape) for tensor in side] for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        return "it gives outputs of shape {} in place of {}".format(*shapes)
    for wanted, got in zip(expected, actual, strict=True):
        if not wanted.is_floating_point():
            # An argmax or a threshold flips where scores all but tie.
            if (wanted != got).float().mean() > 10 * TOLERANCE:
                return "its discrete outputs differ"
        elif wanted.numel():
            wanted, got = wanted.float(), got.float()
            scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(got, wanted, 0, TOLERANCE * scale + 1e-6, equal_nan=True):
                error = float((got - wanted).abs().max())
                return f"its outputs are off by {error:.3g}, where they reach {scale:.3g}"
    return None
