"""Coreset selection: real images at random, or those nearest to the centres of k-means."""

import numpy as np
import torch
from torch import Tensor

from secateur.condense.originals import RealImages
from secateur.data.samples import Ints

_ROUNDS = 25


def random_picks(originals: RealImages, count: int, random: np.random.Generator) -> list[Ints]:
    """`count` indices for each class. They repeat only where a class has no more."""
    labels = range(len(originals.members))
    return [np.resize(originals.choose(label, count, random), count) for label in labels]


def central_rows(features: Tensor, count: int) -> Ints:
    """The index of a distinct row near each k-means centre. `features` is (N, D), shuffled."""
    if len(features) <= count:
        return np.resize(np.arange(len(features)), count)
    centres = features[:count].clone()
    for _ in range(_ROUNDS):
        nearest = torch.cdist(features, centres).argmin(1)
        sizes = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, features)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    distances, rows = torch.cdist(centres, features), []
    for to_centre in distances:
        rows.append(int(to_centre.argmin()))
        distances[:, rows[-1]] = torch.inf
    return np.array(rows)
