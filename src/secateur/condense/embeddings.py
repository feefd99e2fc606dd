"""Distribution matching: DM (Zhao and Bilen, 2023).

Each step draws a random network and, class by class, matches the mean embedding of the synthetic
images to that of real ones. docs/condensation.md lists the departures from the authors' code.
"""

import numpy as np
import torch
from torch import Tensor

from secateur.condense.networks import chunk_size, features_and_logits, fix_statistics, initialized
from secateur.condense.originals import RealImages
from secateur.condense.plan import Plan
from secateur.condense.synthesis import Matcher
from secateur.data.distortions import DistortionParameters
from secateur.data.samples import Ints
from secateur.model.module import Model
from secateur.train.learner import Mode


class EmbeddingMatcher(Matcher):
    def __init__(self, plan: Plan, originals: RealImages, mode: Mode) -> None:
        self._plan, self._originals, self._mode = plan, originals, mode
        self.steps, self.lr = plan.steps, plan.lr

    def backward(self, tiles: Tensor, step: int, random: np.random.Generator) -> float:
        originals, plan = self._originals, self._plan
        network = initialized(plan.architecture, originals.card, int(random.integers(2**32)))
        network.to(originals.device).requires_grad_(False)
        fix_statistics(network, originals, random)
        total = 0.0
        for label in range(len(tiles)):
            draw = originals.draw(plan.augment, random)
            real = self._real_mean(network, originals.choose(label, plan.real_images, random), draw)
            synthetic, _ = features_and_logits(network, draw(originals.enlarge(tiles[label])))
            loss = (synthetic.mean(0) - real).square().sum()
            loss.backward()
            total += loss.item()
        return total / len(tiles)

    def _real_mean(self, network: Model, chosen: Ints, draw: DistortionParameters) -> Tensor:
        originals, layout = self._originals, self._mode.memory_format
        batches = originals.batches(chosen, chunk_size(originals.card, originals.device))
        with self._mode.autocast(originals.device):
            parts = [
                features_and_logits(network, draw(x).contiguous(memory_format=layout))[0]
                for x in batches
            ]
        return torch.cat(parts).mean(0)
