"""Gradient matching: DC (Zhao, Mopuri and Bilen, 2021) and DSA (Zhao and Bilen, 2021).

While a network trains on the synthetic images, they are optimised, class by class, to give it the
same weight gradients as real images. docs/condensation.md lists the departures from the papers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.condense.distances import DISTANCES
from secateur.condense.networks import chunk_size, fix_statistics, initialized
from secateur.condense.originals import RealImages
from secateur.condense.plan import Plan
from secateur.condense.synthesis import Matcher
from secateur.data.distortions import DistortionParameters
from secateur.model.module import Model
from secateur.train.learner import Mode

_NETWORK_BATCH = 256


class GradientMatcher(Matcher):
    def __init__(self, plan: Plan, originals: RealImages, mode: Mode) -> None:
        self._plan, self._originals, self._mode = plan, originals, mode
        self.steps, self.lr = plan.steps, plan.lr
        self._chunk = chunk_size(originals.card, originals.device)
        self.network = self._fresh(0)

    def backward(self, tiles: Tensor, step: int, random: np.random.Generator) -> float:
        if step % self._plan.matching_steps == 0:
            self.network = self._fresh(int(random.integers(2**32)))
        else:
            self._train(tiles.detach(), random)
        fix_statistics(self.network, self._originals, random)
        return sum(self._match(tiles, label, random) for label in range(len(tiles))) / len(tiles)

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state)

    def _fresh(self, seed: int) -> Model:
        network = initialized(self._plan.architecture, self._originals.card, seed)
        return network.to(self._originals.device).train()

    def _match(self, tiles: Tensor, label: int, random: np.random.Generator) -> float:
        originals, plan = self._originals, self._plan
        # The layerwise distance skips vectors, so their gradients are not worth computing.
        weights = [
            p for p in self.network.parameters() if p.ndim > 1 or plan.distance != "layerwise"
        ]
        draw = originals.draw(plan.augment, random)
        real = self._real_gradients(weights, label, draw, random)
        loss = self._loss(draw(originals.enlarge(tiles[label])), label) / tiles.shape[1]
        synthetic = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        distance = DISTANCES[plan.distance](synthetic, real)
        distance.backward(inputs=[tiles])
        return distance.item()

    def _real_gradients(
        self,
        weights: Sequence[Tensor],
        label: int,
        draw: DistortionParameters,
        random: np.random.Generator,
    ) -> list[Tensor]:
        """The gradients on real images. They need no second derivative, so autocast is safe."""
        chosen = self._originals.choose(label, self._plan.real_images, random)
        self.network.zero_grad()
        for images in self._originals.batches(chosen, self._chunk):
            images = draw(images).contiguous(memory_format=self._mode.memory_format)
            with self._mode.autocast(images.device):
                loss = self._loss(images, label) / len(chosen)
            loss.backward(inputs=weights)
        return [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]

    def _loss(self, images: Tensor, label: int) -> Tensor:
        return -self.network.logits(images).float().log_softmax(1)[:, label].sum()

    def _train(self, tiles: Tensor, random: np.random.Generator) -> None:
        """Advance the network on the synthetic images, by plain gradient descent."""
        originals, plan = self._originals, self._plan
        images = originals.enlarge(tiles.flatten(0, 1))
        labels = torch.arange(len(tiles), device=tiles.device).repeat_interleave(tiles.shape[1])
        optimizer = torch.optim.SGD(self.network.train().parameters(), plan.network_lr)
        for _ in range(plan.network_steps):
            order = torch.from_numpy(random.permutation(len(images)))
            for rows in order.tensor_split(-(-len(images) // _NETWORK_BATCH)):
                batch = originals.draw(plan.augment, random, len(rows))(images[rows])
                batch = batch.contiguous(memory_format=self._mode.memory_format)
                optimizer.zero_grad()
                with self._mode.autocast(batch.device):
                    logits = self.network.logits(batch)
                F.cross_entropy(logits.float(), labels[rows]).backward()
                optimizer.step()
