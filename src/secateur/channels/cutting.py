"""Physically removing channels: slice the tensors, and rewrite the sizes in the graph."""

from dataclasses import replace

import numpy as np
import torch

from secateur.channels.analysis import Channels, Units
from secateur.channels.labels import Axis
from secateur.model.module import Model
from secateur.model.origin import Selection, narrow


def cut(channels: Channels, removed: Units) -> Model:
    """A new model without the `removed` units. It shares no memory with the old one."""
    model, stays = channels.model, ~removed[channels.unit]

    def kept(axis: Axis) -> int:
        return int(np.count_nonzero(stays[axis]))

    rewrites = channels.rewrites
    nodes = tuple(rewrites[n.name](kept) if n.name in rewrites else n for n in model.graph.nodes)
    chosen = selections(channels, removed)

    def narrowed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            name: narrow(tensor, chosen[name]) if name in chosen else tensor.clone()
            for name, tensor in tensors.items()
        }

    origin = (
        model.origin.narrowed(chosen) if model.origin and channels.exact[removed].all() else None
    )
    graph = replace(model.graph, nodes=nodes)
    return Model(graph, narrowed(model.tensors()), model.card, narrowed(model.masks), origin)


def selections(channels: Channels, removed: Units) -> dict[str, Selection]:
    """For each tensor that shrinks, a mask of the kept indices along each axis that does."""
    stays = ~removed[channels.unit]
    chosen: dict[str, Selection] = {}
    for name, axes in channels.stored.items():
        shape = channels.model.tensor(name).shape
        selection = {}
        for dim, axis in enumerate(axes):
            keep = torch.from_numpy(stays[axis])
            if keep.all():
                continue
            if (groups := len(axis) // shape[dim]) > 1:
                keep = keep.view(groups, -1).repeat_interleave(shape[0] // groups, dim=0)
            selection[dim] = keep
        if selection:
            chosen[name] = selection
    return chosen
