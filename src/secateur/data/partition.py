"""The names of splits, and holding samples out of one."""

import re
from functools import lru_cache

import numpy as np

from secateur.data.samples import Ints, Samples

ORDER = ("train", "val", "test")

_SPELLINGS = {
    "train": r"train(ing)?",
    "val": r"val|valid|validate|validation|dev|eval|evaluation",
    "test": r"test(ing)?|t10k",
}


@lru_cache(maxsize=1024)
def split_named(word: str) -> str | None:
    """`train`, `val` or `test`, for any usual spelling of one."""
    for split, spelling in _SPELLINGS.items():
        if re.fullmatch(rf"({spelling})[ _-]?(set|data|images)?[ _-]?\d*", word, re.IGNORECASE):
            return split
    return None


def split_within(name: str) -> str | None:
    """The one split that a longer name mentions, as `seg_train` and `x_test` do."""
    found = {split_named(word) for word in re.split(r"[\W_]+", name)} - {None}
    return found.pop() if len(found) == 1 else None


def split_of_table(path: str) -> str | None:
    """The split in a file's name, or else its folder's."""
    *_, folder, name = "", *path.split("/")
    return split_within(name) or split_named(folder)


def hold_out(samples: Samples, count: int, seed: int, *, balanced: bool) -> tuple[Ints, Ints]:
    """The indices that stay, and about `count` that are held out."""
    order = samples.shuffled(np.arange(len(samples)), np.random.default_rng(seed))
    if balanced and samples.labels is not None:
        order, spare = _interleave(order, samples.labels)
        count = min(count, spare) or count
    return np.sort(order[count:]), np.sort(order[:count])


def _interleave(order: Ints, labels: Ints) -> tuple[Ints, int]:
    """A stratified order (each prefix keeps the classes' shares), and how many can be held out.

    One sample of each class leads, so that rare classes are held out too. Another comes last, so
    that no class is taken whole.
    """
    labels = labels[order]
    sizes = np.bincount(labels)
    rank = np.empty(len(order))
    rank[np.argsort(labels, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
    place = np.where(rank == 0, 0, (rank + 0.5) / sizes[labels])
    last = rank == sizes[labels] - 1
    return order[np.argsort(np.where(last, 1, place), kind="stable")], int((~last).sum())
