"""A split of a torch dataset, whose samples and labels reach the model as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.mask_classes import VOID
from secateur.data.samples import IGNORE
from secateur.data.split import Split
from secateur.data.streams import Loaded, Stream
from secateur.spec.class_names import listed
from secateur.spec.distortions import Augment
from secateur.spec.errors import MismatchError
from secateur.spec.models import Input

_COUNTED = 256  # samples, for the classes' frequencies


@dataclass(frozen=True, eq=False)
class StreamSplit(Split):
    samples: Stream
    class_labels: bool = False
    """Whether the labels are indices of the model's outputs."""

    def class_counts(self) -> Tensor:
        counts = torch.zeros(self.card.class_offset + self.card.class_count, dtype=torch.long)
        for batch in self.subset(_COUNTED, 0).batches(16):
            assert batch.labels is not None
            counts += batch.labels[batch.labels != IGNORE].bincount(minlength=len(counts))
        return counts

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        augment: Augment = False,
        start: int = 0,
        shard: tuple[int, int] = (0, 1),
        device: torch.device | str = "cpu",
    ) -> Iterator[Batch]:
        """The dataset's own transforms are its only augmentation."""
        order, (rank, world) = self._order(batch_size, seed), shard
        plan = [
            (
                order[n * batch_size : (n + 1) * batch_size],
                int(np.random.SeedSequence([seed or 0, n]).generate_state(1)[0]),
            )
            for n in range(start, -(-len(order) // batch_size))
        ]
        for loaded in self.samples.load(plan):
            inputs = [tensor.to(device) for tensor in self._inputs(loaded)]
            labels = self._labels(loaded.labels).to(device) if self.labelled else None
            yield Batch.of(self.card, inputs, labels)[rank::world]

    def _inputs(self, loaded: Loaded) -> list[Tensor]:
        names, given = [spec.name for spec in self.card.signature], loaded.inputs
        if not given.keys() >= {*names}:
            if len(names) == 1 and not all(map(str.isdecimal, given)):  # beside ids or weights
                given = {names[0]: max(given.values(), key=Tensor.dim)}
            if len(given) != len(names) or (len(names) > 1 and not all(map(str.isdecimal, given))):
                raise MismatchError(
                    f"the model takes {listed(names)}, and a batch has {listed([*given])}; "
                    "yield (inputs, labels), or a dict with the model's names and `labels`"
                )
            given = dict(zip(names, given.values(), strict=True))
        return [_checked(spec, given[spec.name]) for spec in self.card.signature]

    def _labels(self, labels: Tensor | None) -> Tensor:
        if labels is None:
            raise MismatchError("some batches have labels and others none; label every sample")
        if not self.class_labels:
            return labels.float() if labels.is_floating_point() else labels
        classes = self.card.class_offset + self.card.class_count
        labels = (labels[:, 0] if labels.shape[1:2] == (1,) else labels).long()
        if labels.ndim > 1 and classes < VOID:
            labels = labels.where((labels != VOID) & (labels >= 0), IGNORE)
        if len(strays := labels[((labels < 0) | (labels >= classes)) & (labels != IGNORE)]):
            raise MismatchError(
                f"a batch has the label {int(strays[0])}, and the model's classes are 0 to "
                f"{classes - 1}; number the labels as its outputs, or state its `task`"
            )
        return labels


def _checked(spec: Input, tensor: Tensor) -> Tensor:
    sizes = zip(spec.shape, tensor.shape, strict=False)
    fits = tensor.ndim == len(spec.shape) and all(type(n) is str or n == have for n, have in sizes)
    if not fits or (tensor.dtype == torch.uint8 and spec.dtype == "float32"):
        raise MismatchError(
            f"the model's {spec.name} is {spec.dtype} of shape {spec.shape}, and a batch has "
            f"{tensor.dtype} of shape {tuple(tensor.shape)}; nothing is resized or normalised for "
            "a torch dataset, so do that in its transform"
        )
    return tensor.to(getattr(torch, spec.dtype))
