"""A dataset whose single images are poor teachers, and steps that are over in a second."""

from functools import cache

import numpy as np
import torch

import secateur
from secateur.condense.originals import RealImages
from secateur.condense.plan import write_plan
from secateur.spec.condensation import Condense

NAMES = ("ant", "bee", "fly")
TINY = "convnet:width=8,depth=1"


def arrays(size=(8, 8), channels=3, train=60, noise=70):
    """Each class is a faint symmetric pattern under much noise, which averaging brings out."""
    random = np.random.default_rng(0)
    coarse = torch.from_numpy(random.normal(0, 22, (len(NAMES), channels, 3, 3)))
    patterns = torch.nn.functional.interpolate(coarse + coarse.flip(3), size, mode="bilinear")
    found = {"classes": np.array(NAMES)}
    for split, count in {"train": train, "test": 50}.items():
        labels = np.arange(count * len(NAMES)) % len(NAMES)
        images = (
            128 + patterns.numpy()[labels] + random.normal(0, noise, (len(labels), channels, *size))
        )
        found |= {f"x_{split}": images.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    return found


@cache
def insects(**options):
    return secateur.load_dataset(arrays(**options))


def step(**options):
    base = {"type": "condense", "images_per_class": 1, "architecture": TINY, "evaluation": None}
    return base | options


def condense(dataset=None, *, model=None, seed=0, **options):
    return secateur.run([step(**options)], model=model, dataset=dataset or insects(), seed=seed)


def prepared(**options):
    """A plan with its real images, and tiles to start from."""
    plan = write_plan(Condense.parse(step(**options)), insects())
    originals = RealImages(insects(), plan.card, torch.device("cpu"))
    picks = [members[: plan.count] for members in originals.members]
    return plan, originals, originals.shrink(picks, plan.tile_size).requires_grad_()


def pixels(result):
    return result.dataset.splits["train"].inputs
