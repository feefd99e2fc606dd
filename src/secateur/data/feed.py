"""A dataset bound to a model: the roles of its splits, and batches that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.dataset import IGNORE, Dataset
from secateur.data.modalities import modality_for
from secateur.data.named_inputs import match_arrays
from secateur.data.objective import Objective
from secateur.data.partition import hold_out, split_named
from secateur.data.samples import Array, Ints
from secateur.data.split import Split
from secateur.data.stream_split import StreamSplit
from secateur.data.streams import Stream
from secateur.spec.base import suggest
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.models import Card
from secateur.spec.pairing import UNUSED_SPANS, label_mismatch, match_labels
from secateur.spec.tasks import TASKS

__all__ = ["IGNORE", "Feed", "Split"]

# A pretrained model loses these images from its training, so they are few.
HOLDOUT_SHARE = 0.04
HOLDOUT_RANGE = 32, 1000


class Feed:
    """`train` is learnt from, `holdout` may steer, and `report` is only ever scored."""

    def __init__(
        self, dataset: Dataset, card: Card, seed: int = 0, objective: Objective | None = None
    ) -> None:
        self.dataset, self.card, self.seed = dataset, card, seed
        self.objective = objective or Objective()
        self._encoded = {name: samples.encoded(card) for name, samples in dataset.splits.items()}
        self.notes = tuple(
            f"In {name!r}, {note}" for name, each in self._encoded.items() for note in each.notes
        )
        self._labelled = self._check_labels()
        self._outputs = self._match_classes() if self._labelled else None
        self.notes += dataset_notes(dataset.summary)
        first = next(iter(self._encoded.values()))
        self.card = modality_for(first, self.card).fitted_card(dataset.summary)
        self._splits = {name: self._view(name) for name in dataset.splits}
        usable = [
            name
            for name, samples in dataset.splits.items()
            if samples.labelled or dataset.summary.task is None
        ]
        # Where only the training images have labels, loading has held some out already.
        self.report = self._splits["test" if "test" in usable else "val"]
        self._spare = [name for name in self._splits if name != self.report.name and name != "test"]

    @property
    def trainable(self) -> bool:
        """Whether there is anything besides the report split."""
        return bool(self._spare)

    @cached_property
    def train(self) -> Split:
        split = self._roles[0]
        learns = (
            self.card.task_info.learns and split.suits_task
        ) or self.objective.loss is not None
        return replace(split, labelled=split.labelled and learns, for_learning=True)

    @property
    def holdout(self) -> Split:
        return self._roles[1]

    def split(self, name: str) -> Split:
        """A whole split of the dataset, or the `holdout`."""
        if name == "holdout":
            return self.holdout
        if (found := self._splits.get(split_named(name) or name)) is None:
            choices = suggest(name, [*self._splits, "holdout"])
            raise InvalidRequestError(f"the dataset has no split {name!r}; {choices}")
        return found

    @cached_property
    def _roles(self) -> tuple[Split, Split]:
        if not self.trainable:
            raise InvalidRequestError(
                f"the dataset has only a {self.report.name!r} split, which is kept for scoring; "
                "add a 'train' split, or have the samples divided by giving them in a folder or a "
                "file whose name is no split's"
            )
        whole, *others = (self._splits[name] for name in self._spare)
        if others and others[0].labelled >= whole.labelled:
            return whole, others[0]
        least, most = HOLDOUT_RANGE
        count = max(round(HOLDOUT_SHARE * len(whole)), min(least, len(whole) // 10), 1)
        kept, held = hold_out(
            whole.samples, min(count, most), self.seed, balanced=self.dataset.balanced
        )
        return whole.of(kept if len(kept) else held), replace(whole.of(held), name="holdout")

    def _check_labels(self) -> bool:
        """Whether the labels are of use. Refuses those of another task."""
        kind, card = self.dataset.summary.task, self.card
        if kind is None or kind in card.task_info.labels or self.objective.has_function:
            return kind is not None
        if TASKS[kind].windowed:
            self.notes += (UNUSED_SPANS,)
            return False
        if not card.task_info.learns and any(each.paired for each in self._encoded.values()):
            return True
        if not card.task_info.labels:
            self.notes += ("The model's outputs have no known meaning, so labels go unused.",)
            return False
        raise label_mismatch(card, kind)

    def _match_classes(self) -> Tensor | None:
        summary, card, legend = self.dataset.summary, self.card, self.dataset.legend
        samples = next(each for each in self.dataset.splits.values() if each.labelled)
        if isinstance(samples, Stream) or not summary.classes:
            return None
        if card.task_info.numeric and samples.labels is not None:
            return _numbers(summary.classes)
        if card.num_classes is None or summary.task not in card.task_info.labels:
            return None if samples.targets is not None else torch.arange(len(summary.classes))
        found = match_labels(summary.classes, card, legend.examples if legend else {})
        self.card = card.model_copy(update={"classes": found.names})
        self.notes += (found.note,) if found.note else ()
        return torch.tensor(found.outputs) + card.class_offset

    def _view(self, name: str) -> Split:
        samples = self._encoded[name]
        card, indices = self.card, np.arange(len(samples))
        labelled = self._labelled and samples.labelled
        kind, takes = self.dataset.summary.task, card.task_info.labels
        plain: dict[str, Any] = {
            "objective": self.objective,
            "suits_task": kind in takes or samples.paired,
        }
        if isinstance(samples, Stream):
            classes = bool(card.num_classes) and kind in takes[-1:]
            return StreamSplit(
                name,
                samples,
                indices,
                card,
                None,
                labelled,
                None,
                None,
                class_labels=classes,
                **plain,
            )
        arrays = match_arrays(samples, card)
        frame = modality_for(samples, card).frame()
        outputs, legend = self._outputs if labelled else None, self.dataset.legend
        lengths = _lengths(arrays, card)
        return Split(
            name, samples, indices, card, frame, labelled, outputs, legend, arrays, lengths, **plain
        ).of(indices)


def dataset_notes(summary: DatasetSummary) -> tuple[str, ...]:
    """What loading assumed, and the samples and labels that it left out."""
    lost = [f"{n:,} {what}" for what, n in summary.skipped.items() if not what.endswith("files")]
    return summary.notes + (f"Left out of the dataset: {'; '.join(lost)}.",) * bool(lost)


def _numbers(classes: Sequence[str]) -> Tensor:
    """Whole-number targets are loaded as classes."""
    try:
        return torch.tensor([float(name) for name in classes])
    except ValueError:
        raise MismatchError(
            f"the model predicts numbers, and the dataset's labels are {listed(classes)}; give "
            "numbers, or state the model's `task`"
        ) from None


def _lengths(arrays: Mapping[int, Array], card: Card) -> Ints | None:
    for place, spec in enumerate(card.signature):
        if spec.mask and isinstance(spec.shape[1], str):
            real = arrays[place].astype(bool) == (spec.mask == "real")
            return real.shape[1] - real[:, ::-1].argmax(1)
    return None
