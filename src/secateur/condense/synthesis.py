"""The optimisation loop that all methods share: gradient descent on the synthetic pixels."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.condense.networks import seeded
from secateur.condense.originals import RealImages
from secateur.spec.errors import DivergedError
from secateur.spec.events import Reporter

_POINTS = 200


class Matcher(ABC):
    """One method: its loss between real and synthetic images, and its optimiser of the pixels."""

    steps: int
    lr: float

    @abstractmethod
    def backward(self, tiles: Tensor, step: int, random: np.random.Generator) -> float:
        """Accumulate the loss's gradient in `tiles.grad`, and return the mean loss over classes."""

    def optimizer(self, tiles: Tensor) -> torch.optim.Optimizer:
        return torch.optim.SGD([tiles], self.lr, momentum=0.5)

    def rate(self, step: int) -> float:
        return self.lr

    def state_dict(self) -> dict[str, Any]:
        """The state to save in a snapshot."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the state from a snapshot."""


def synthesise(
    start: Tensor, matcher: Matcher, originals: RealImages, seed: int, reporter: Reporter
) -> Tensor:
    """Optimise tiles from `start`. Each step is seeded by its number, so resuming is exact."""
    saved = reporter.resumed()
    tiles = (saved["tiles"] if saved else start).to(originals.device, copy=True).requires_grad_()
    optimizer, done = matcher.optimizer(tiles), 0
    if saved:
        done = saved["done"]
        optimizer.load_state_dict(saved["optimizer"])
        matcher.load_state_dict(saved["matcher"])

    def state() -> dict[str, Any]:
        parts = {"optimizer": optimizer.state_dict(), "matcher": matcher.state_dict()}
        return {"done": done, "tiles": tiles.detach(), **parts}

    while done < matcher.steps:
        random = np.random.default_rng([seed, done])
        optimizer.zero_grad()
        with seeded(int(random.integers(2**32)), originals.device):
            loss = matcher.backward(tiles, done, random)
        optimizer.param_groups[0]["lr"] = matcher.rate(done)
        optimizer.step()
        done += 1
        if not (np.isfinite(loss) and tiles.isfinite().all()):
            raise DivergedError(
                f"the pixels or their loss are not finite at step {done} of {matcher.steps} in "
                f"`condense`; lower `lr` from {matcher.lr:g}, or `network_lr` if you raised it"
            )
        # Unlike in the papers, pixels are clamped: they are delivered in 8 bits.
        tiles.data.clamp_(originals.black, originals.white)
        if done % max(1, matcher.steps // _POINTS) == 0 or done == matcher.steps:
            reporter.point(done, loss=loss, lr=matcher.rate(done - 1))
        reporter.progress("condensing", done / matcher.steps)
        reporter.snapshot(done, state)
    return tiles.detach()
