"""Mapping the pixel values of masks to classes, and refusing masks that are ambiguous."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from secateur.data.dataset import IGNORE, Contents, Legend, Remarks
from secateur.data.samples import Array, Ints, Samples
from secateur.data.threads import read_ahead
from secateur.spec.class_names import numbered
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

VOID = 255
"""What most datasets write for pixels that have no label."""
MAX_VALUE = 2**16 - 1
"""Never a class. It also stands for the negative labels that arrays can hold."""


class MaskHistograms:
    """A histogram of the pixel values in each mask. Building it decodes each mask once."""

    def __init__(self, splits: Mapping[str, Samples]) -> None:
        self._splits = splits
        self._counts: dict[str, list[tuple[Ints, Ints]]] = {}
        self.examples: dict[int, str] = {}
        """For each value, the first mask that has it."""
        self.black_and_white: str | None = None
        """The first mask that has just the values 0 and 255."""
        for split, samples in splits.items():
            if samples.masks is not None:
                masks = read_ahead(samples.mask, range(len(samples)), samples.loader_workers(None))
                self._counts[split] = [self._count(name, mask) for name, mask in masks]

    def _count(self, name: str, mask: Array) -> tuple[Ints, Ints]:
        counts = np.bincount(mask.ravel())
        values = np.flatnonzero(counts)
        for value in values.tolist():
            self.examples.setdefault(value, name)
        if values.tolist() == [0, VOID]:
            self.black_and_white = self.black_and_white or name
        return values, counts[values]

    def interpret(self, options: DatasetOptions, remarks: Remarks) -> Contents:
        """Label the masks as the options say, and by convention where they say nothing."""
        ignored = self._ignored(options, remarks) | {MAX_VALUE}.difference(
            options.mask_values or ()
        )
        values = options.mask_values
        if values is None:
            top = max(self.examples.keys() - ignored, default=0)
            values = tuple(range(len(options.classes) if options.classes else top + 1))
        if not options.classes and 2 * len(self.examples) < len(values):
            remarks.notes.append(
                f"Most values up to {max(values)} occur in no mask. If the classes are "
                "not numbered 0, 1, 2 and so on, state `mask_values`."
            )
        if options.classes and len(options.classes) != len(values):
            raise InvalidDatasetError("`classes` and `mask_values` must have the same length")
        return self.label(options.classes or numbered(len(values)), values, ignored)

    def _ignored(self, options: DatasetOptions, remarks: Remarks) -> set[int]:
        if options.ignore_label is not None:
            return {options.ignore_label}
        many = len(options.classes or ()) > VOID or VOID - 1 in self.examples
        if VOID not in self.examples or options.mask_values or many:
            return set()
        if self.black_and_white:
            raise InvalidDatasetError(
                f"the mask {self.black_and_white} holds only 0 and 255, and 255 could be a class "
                "or unlabelled; state mask_values=[0, 255] for a class, or ignore_label=255"
            )
        remarks.notes.append("Mask pixels of 255 are taken as unlabelled.")
        return {VOID}

    def label(self, classes: Sequence[str], values: Sequence[int], ignored: set[int]) -> Contents:
        """Map `values`, one for each class, to labels. Any other value must be in `ignored`."""
        if strays := sorted(self.examples.keys() - ignored - set(values)):
            raise InvalidDatasetError(
                f"the mask {self.examples[strays[0]]} has the label {strays[0]}, which is none of "
                f"the {len(classes)} classes; correct it, add its class, or state "
                f"ignore_label={strays[0]}"
            )
        position = {value: place for place, value in enumerate(values) if value not in ignored}
        labels = np.array([position.get(v, IGNORE) for v in range(max(self.examples) + 1)])
        examples = {position[v]: name for v, name in self.examples.items() if v in position}
        splits = dict(self._splits)
        for split, counts in self._counts.items():
            pixels = np.zeros((len(counts), len(classes)), dtype=np.int64)
            for row, (found, count) in zip(pixels, counts, strict=True):
                counted = labels[found] != IGNORE
                row[labels[found][counted]] = count[counted]
            splits[split] = replace(splits[split], pixels=pixels)
        return Contents(splits, tuple(classes), Legend(labels, examples))
