"""The names of splits, and holding samples out of one."""

import re
from functools import lru_cache

import numpy as np

from secateur.data.dataset import Contents, Remarks
from secateur.data.samples import Ints, Samples
from secateur.spec.datasets import DatasetOptions

ORDER = ("train", "val", "test")
TEST_SHARE = 0.2
MAX_TEST = 10_000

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
    shared = samples.shared()
    own = np.setdiff1d(np.arange(len(samples)), shared, assume_unique=True)
    order = samples.shuffled(own, np.random.default_rng(seed))
    count = samples.boundary(order, -(-count * len(own) // len(samples)))
    if balanced and samples.labels is not None:
        order, spare = _interleave(order, samples.labels)
        count = min(count, spare) or count
    return np.union1d(order[count:], shared), np.union1d(order[:count], shared)


def ensure_report_split(contents: Contents, options: DatasetOptions, remarks: Remarks) -> None:
    """Done once here, not for each job, so that chained jobs are scored on the same images."""
    splits = {name: samples for name, samples in contents.splits.items() if len(samples)}
    any_labels = any(samples.labelled for samples in splits.values())
    scorable = [name for name in splits if splits[name].labelled or not any_labels]
    if scorable == ["train"]:
        name = "val" if "test" in splits else "test"
        splits |= _divide(splits.pop("train"), name, options, remarks)
        contents.unsplit = "train" in splits
    contents.splits = {name: splits[name] for name in ORDER if name in splits}


def _divide(
    whole: Samples, name: str, options: DatasetOptions, remarks: Remarks
) -> dict[str, Samples]:
    share = options.test_share or min(TEST_SHARE, MAX_TEST / len(whole))
    if share == 1 or len(whole) == 1:
        return {name: whole}
    # A class with one sample cannot stand on both sides.
    sizes = np.bincount(whole.labels if options.balanced and whole.labels is not None else [0])
    classes = sum(int(size > 1) for size in sizes)
    count = min(max(round(share * len(whole)), classes, 1), len(whole) - 1)
    kept, held = hold_out(whole, count, options.seed, balanced=options.balanced)
    remarks.notes.append(
        f"There is no test or validation split to score, so a holdout of {len(held):,} of the "
        f"{len(whole):,} samples serves as {name!r} "
        f"({'class-balanced' if classes else 'random'}, seed {options.seed}). "
        "To score all of them instead, load the dataset with test_share=1."
    )
    return {"train": whole.take(kept), name: whole.take(held)}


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
