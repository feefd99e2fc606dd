"""A batch, as a model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from secateur.spec.models import Card


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Tensor, ...]
    """In the order of `Card.signature`. Images are normalised."""
    labels: Tensor | None = None
    """Classes as (N,) or (N, H, W) indices of the model's outputs, or `IGNORE`; or else floats."""
    mask: Tensor | None = None
    """(N, sequence): True at the positions that are not padding."""
    main: int = 0
    """The place of the main input."""
    indices: Tensor | None = None
    """(N,), on the CPU: each row's place in its split's samples. A torch dataset has none."""

    @classmethod
    def of(
        cls,
        card: Card,
        inputs: Sequence[Tensor],
        labels: Tensor | None,
        indices: Tensor | None = None,
    ) -> Self:
        """With the mask and the main input that the card names."""
        pairs = zip(card.signature, inputs, strict=True)
        masks = (tensor.bool() == (spec.mask == "real") for spec, tensor in pairs if spec.mask)
        return cls(tuple(inputs), labels, next(masks, None), card.main_input, indices)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        labels, mask = (None if x is None else x[rows] for x in (self.labels, self.mask))
        inputs, own = (
            tuple(x[rows] for x in self.inputs),
            rows.cpu() if isinstance(rows, Tensor) else rows,
        )
        indices = None if self.indices is None else self.indices[own]
        return replace(self, inputs=inputs, labels=labels, mask=mask, indices=indices)

    __iter__ = None  # or Python would iterate by `__getitem__`, which takes many rows at once

    @property
    def places(self) -> NDArray[np.int64]:
        """The `indices`, for a metric that looks its rows up."""
        assert self.indices is not None
        return self.indices.numpy()

    @property
    def main_input(self) -> Tensor:
        """The images, or the token ids."""
        return self.inputs[self.main]
