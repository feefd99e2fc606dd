"""How the values of an edited model line up with those of the model that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from secateur.channels.analysis import Channels, Units
from secateur.model.module import Model
from secateur.model.origin import Selection, narrow


@dataclass(frozen=True)
class Correspondence:
    """A student's node should compute what the teacher's node of the same name does.

    So an edit keeps the names of the nodes whose meaning it keeps. Factors, a dropped block and
    rounded weights need no more than that.
    """

    kept: Mapping[str, Selection] = field(default_factory=dict)
    """By node: the indices of the teacher's value that the student's still has."""

    @classmethod
    def of_cut(cls, channels: Channels, removed: Units) -> Self:
        stays = ~removed[channels.unit]
        kept = {
            name: {
                dim: torch.from_numpy(stays[a]) for dim, a in enumerate(axes) if not stays[a].all()
            }
            for name, axes in channels.values.items()
            if isinstance(axes, tuple)
        }
        return cls({name: selection for name, selection in kept.items() if selection})

    def target(self, name: str, value: Tensor) -> Tensor:
        """What the student's node aims at, given the teacher's value."""
        return narrow(value, self.kept.get(name, {}))

    def matches(self, name: str, student: Model, teacher: Model) -> bool:
        """Whether the student's node has a target, and one of its own shape."""
        ours, theirs = (model.shapes.values.get(name) for model in (student, teacher))
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            return False
        kept = self.kept.get(name, {})
        sizes = [int(kept[dim].sum()) if dim in kept else n for dim, n in enumerate(theirs.shape)]
        return list(ours.shape) == sizes
