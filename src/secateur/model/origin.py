"""Which indices of the original tensors a pruned model kept, to map its weights back to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateur.model.graph import Graph

Selection = Mapping[int, Tensor]
"""For each cut axis of a tensor, a bool mask of what stays.

Axis 1 of a grouped convolution's weight keeps other columns in each group, so its mask has one
row for each index of axis 0.
"""


def narrow(tensor: Tensor, selection: Selection) -> Tensor:
    """The part of `tensor` that stays."""
    for axis in sorted(selection, reverse=True):
        keep = selection[axis].to(tensor.device)
        if keep.ndim == 2:
            tensor = tensor[keep].unflatten(0, (len(keep), -1))
        else:
            tensor = tensor.index_select(axis, keep.nonzero()[:, 0])
    return tensor


def widen(tensor: Tensor, selection: Selection, fill: float = 0) -> Tensor:
    """The inverse of `narrow`, with `fill` where something was cut."""
    for axis in sorted(selection):
        keep = selection[axis]
        wide = tensor.new_full(
            (*tensor.shape[:axis], keep.shape[-1], *tensor.shape[axis + 1 :]), fill
        )
        if keep.ndim == 2:
            wide[keep] = tensor.flatten(0, 1)
        else:
            wide.index_copy_(axis, keep.nonzero()[:, 0], tensor)
        tensor = wide
    return tensor


@dataclass(frozen=True)
class Origin:
    """Enough to lay a pruned model's weights out for the class that it was captured from."""

    graph: Graph
    """The graph as it was captured. Running it shows whether such a layout is exact."""
    dropped: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of `state_dict` entries that the graph does not use, such as a training head."""
    kept: Mapping[str, Selection] = field(default_factory=dict)
    """For each tensor that was cut, what stays of the original."""

    def narrowed(self, cut: Mapping[str, Selection]) -> "Origin":
        """The origin after a further cut."""
        kept = {name: _compose(self.kept.get(name, {}), later) for name, later in cut.items()}
        return Origin(self.graph, self.dropped, {**self.kept, **kept})


def _compose(first: Selection, second: Selection) -> Selection:
    """The selection, in the original's indices, of cutting by `first` and then by `second`."""
    composed = dict(first)
    for axis, keep in second.items():
        earlier = first.get(axis, torch.ones(keep.shape[-1], dtype=torch.bool))
        if keep.ndim == earlier.ndim == 1:
            composed[axis] = earlier.masked_scatter(earlier, keep)
            continue
        rows = first.get(0, torch.ones(len(keep if keep.ndim == 2 else earlier), dtype=torch.bool))
        # Rows that are gone may keep any columns, as long as they keep as many as the others.
        keep = keep.expand(int(rows.sum()), -1)[(rows.cumsum(0) - 1).clamp(min=0)]
        earlier = earlier.expand(len(rows), -1)
        composed[axis] = earlier.masked_scatter(earlier, keep)
    return composed
