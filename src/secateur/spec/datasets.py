"""How a dataset is loaded, and what it reports about itself."""

from secateur.spec.base import Record, Spec
from secateur.spec.models import Task


class DatasetOptions(Spec):
    """The options of `load_dataset` and of a dataset upload."""

    source: str | None = None
    """A public dataset to download by name, where there is no file."""


class DatasetSummary(Record):
    """What was understood of a dataset."""

    task: Task | None
    """None for unlabelled images."""
    classes: tuple[str, ...]
    splits: dict[str, int]
    """The count of images in each split."""
    notes: tuple[str, ...] = ()
