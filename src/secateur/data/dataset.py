"""A dataset: splits of samples that share one list of classes."""

from collections import Counter
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from secateur.data.samples import IGNORE, Ints, Samples
from secateur.data.saving import save
from secateur.spec.datasets import DatasetSummary

__all__ = ["IGNORE", "Contents", "Dataset", "Legend", "Remarks"]


@dataclass(frozen=True)
class Legend:
    """What the values in masks mean."""

    labels: Ints
    """For each value, a position in the dataset's classes, or `IGNORE`."""
    examples: dict[int, str]
    """For each class that occurs, a mask that has it."""


@dataclass
class Contents:
    """The splits and classes that a layout's reader found."""

    splits: dict[str, Samples]
    classes: tuple[str, ...] = ()
    legend: Legend | None = None
    task: str | None = None
    """What the labels are for, where they are neither one class a sample nor masks."""
    unsplit: bool = False


@dataclass
class Remarks:
    """The files skipped and the assumptions made while loading, for the summary."""

    skipped: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def skip(self, reason: str, count: int = 1) -> None:
        if count:
            self.skipped[reason] += count


@dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """Made by `load_dataset`. Its files must stay in place for as long as it is used."""

    splits: dict[str, Samples]
    summary: DatasetSummary
    legend: Legend | None = None
    balanced: bool = True
    """Whether a holdout keeps each class's share."""

    def save(self, path: str | PathLike[str], split: str = "train") -> Path:
        """Write one split in 8 bits: a `.zip` of class folders, an `.npz`, or a `.png` grid."""
        return save(self, Path(path), split)

    def __repr__(self) -> str:
        summary = self.summary
        return f"Dataset({summary.task}, {len(summary.classes)} classes, splits={summary.splits})"
