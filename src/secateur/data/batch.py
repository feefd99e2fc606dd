"""A batch, as a model takes it."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Tensor, ...]
    """In the order of `Card.signature`. Images are normalised."""
    labels: Tensor | None = None
    """(N,) or (N, H, W): indices of the model's outputs, or `IGNORE`."""
    mask: Tensor | None = None
    """(N, sequence): True at the positions that are not padding."""
    main: int = 0
    """The place of the main input."""

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        labels, mask = (None if x is None else x[rows] for x in (self.labels, self.mask))
        return replace(self, inputs=tuple(x[rows] for x in self.inputs), labels=labels, mask=mask)

    __iter__ = None  # or Python would iterate by `__getitem__`, which takes many rows at once

    @property
    def images(self) -> Tensor:
        """The main input."""
        return self.inputs[self.main]
