"""The default method: distribution matching in the features of a trained network, the expert.

It departs from DM (Zhao and Bilen, 2023), whose random networks separate classes poorly and so need
many steps. Images fitted to one trained network overfit it, so each step perturbs the expert's
weights afresh. A cross-entropy term is added. Real batches are small, since Adam averages them.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from secateur.condense.networks import chunk_size, features_and_logits, fix_statistics
from secateur.condense.originals import RealImages
from secateur.condense.plan import Plan
from secateur.condense.synthesis import Matcher
from secateur.data.distortions import DistortionParameters
from secateur.data.image_shape import convert
from secateur.data.samples import Ints
from secateur.model.module import Model
from secateur.spec.training import Train

_MOST_NOISE = 0.8  # in the noisiest copy, as a share of each weight tensor's std
_LEAST_AGREEMENT = 0.5  # of the noisiest copy with the expert
_LABEL_WEIGHT = 0.01
_TRAINING_IMAGES = 100_000


def training(images: int) -> Train:
    """How to train an expert on this many images."""
    return Train(epochs=min(30, _TRAINING_IMAGES / images), lr=6e-3, keep="last")


@dataclass(frozen=True)
class Expert:
    """A trained network, which may take images of another size and know other classes too."""

    model: Model
    outputs: Tensor
    """The index of the model's output for each class of the dataset."""
    originals: RealImages

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features (N, D) and logits (N, classes)."""
        images = convert(images, self.originals.card, self.model.card)
        if images.ndim == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        features, logits = features_and_logits(self.model, images)
        return features, logits[:, self.outputs]

    def outputs_on_real(
        self, indices: Ints, draw: DistortionParameters | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features and logits of real images."""
        originals = self.originals
        batches = originals.batches(indices, chunk_size(self.model.card, originals.device))
        parts = [self(draw(images) if draw else images) for images in batches]
        features, logits = map(torch.cat, zip(*parts, strict=True))
        return features, logits

    def jittered(self, noise: float, random: np.random.Generator) -> Self:
        """A copy with Gaussian noise in all layers but the last, rescaled to keep each std."""
        model = deepcopy(self.model)
        *body, _ = model.layers().values()
        for weight in (model.tensor(name) for names in body for name in names):
            if weight.ndim > 1:
                draw = torch.from_numpy(random.standard_normal(weight.shape, np.float32))
                weight.add_(draw.to(weight.device) * noise * weight.std(correction=0))
                weight.div_(math.hypot(1, noise))
        fix_statistics(model, self.originals, random)
        return type(self)(model, self.outputs, self.originals)


class ExpertMatcher(Matcher):
    def __init__(self, plan: Plan, expert: Expert, seed: int) -> None:
        self._plan, self._expert = plan, expert
        self.steps, self.lr = plan.steps, plan.lr
        self._noise = self._calibrate_noise(seed)

    def backward(self, tiles: Tensor, step: int, random: np.random.Generator) -> float:
        originals, plan = self._expert.originals, self._plan
        copy, total = self._expert.jittered(self._noise * random.random(), random), 0.0
        for label in range(len(tiles)):
            draw = originals.draw(plan.augment, random)
            real, _ = copy.outputs_on_real(originals.choose(label, plan.real_images, random), draw)
            variance, mean = torch.var_mean(real, dim=0, correction=0)
            spread = variance.sum() + 1e-3 * mean.square().sum() + 1e-12  # > 0 even for one image
            features, logits = copy(draw(originals.enlarge(tiles[label])))
            gap = (features.mean(0) - mean).square().sum() / spread
            # Tiles can match a mean while each is unlike its class, yet they get hard labels.
            loss = gap - _LABEL_WEIGHT * logits.log_softmax(1)[:, label].mean()
            loss.backward()
            total += loss.item()
        assert tiles.grad is not None
        tiles.grad /= tiles.grad.norm().clamp(min=1e-30)  # so that all copies weigh the same
        return total / len(tiles)

    def optimizer(self, tiles: Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam([tiles], self.lr, betas=(0.8, 0.99), eps=1e-12)

    def rate(self, step: int) -> float:
        return self.lr * min(1, 2 * (1 - step / self.steps))

    def _calibrate_noise(self, seed: int) -> float:
        """The largest noise level at which most predictions hold. A deep network bears less."""
        random = np.random.default_rng([seed, 0, 2])
        chosen = random.permutation(self._expert.originals.split.indices)[:256]

        def answers(expert: Expert) -> Tensor:
            return expert.outputs_on_real(chosen)[1].argmax(1)

        own, noise = answers(self._expert), _MOST_NOISE
        for _ in range(8):
            same = answers(self._expert.jittered(noise, random)) == own
            if same.float().mean() >= _LEAST_AGREEMENT:
                break
            noise *= 0.7
        return noise
