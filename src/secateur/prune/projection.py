"""The `project` step: keep the strongest columns of some layers, and zero the rest."""

from copy import deepcopy

import numpy as np
import torch

from secateur.channels.analysis import analyse
from secateur.channels.columns import column_masks, column_norms, unread
from secateur.context import Context
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import select
from secateur.spec.projection import Project, ProjectResult


@torch.no_grad()
def project(model: Model, step: Project, context: Context) -> tuple[Model, ProjectResult]:
    norms = column_norms(model)
    counts = column_counts({name: len(norm) for name, norm in norms.items()}, step)
    keep = {
        name: norms[name].argsort(descending=True, stable=True).argsort() < count
        for name, count in counts.items()
    }
    projected = deepcopy(model)
    for name, mask in column_masks(model, keep).items():
        projected.tensor(name).masked_fill_(~mask, 0)
    zeroed = _zero_idle_filters(projected) if step.zero_filters else {}
    return projected, ProjectResult(columns=counts, zeroed_filters=zeroed)


def column_counts(widths: dict[str, int], step: Project) -> dict[str, int]:
    """How many columns each named layer keeps. Where patterns overlap, the later one wins."""
    counts = {}
    for pattern, keep in step.keep.items():
        for name in select(widths, [pattern], "keep"):
            count = keep if isinstance(keep, int) else max(1, round(keep * widths[name]))
            if count > widths[name]:
                raise InvalidRequestError(
                    f"keep: {name} has {widths[name]} input channels, so it cannot keep {count}; "
                    "ask for fewer, or for a share such as 0.5"
                )
            counts[name] = count
    return counts


def _zero_idle_filters(model: Model) -> dict[str, int]:
    """Zero the filters and biases whose channels nothing reads. The output stays as it is."""
    channels = analyse(model)
    idle = (unread(channels) & channels.exact)[channels.unit]
    zeroed = {}
    for reader in channels.readers:
        if not isinstance(reader.weight, Stored) or not idle[reader.outputs].any():
            continue
        gone = torch.from_numpy(idle[reader.outputs])
        weight = model.tensor(reader.weight.name)
        spread = gone.view(reader.groups, -1, 1, 1).expand(reader.matrix(weight).shape)
        weight.masked_fill_(reader.unmatrix(spread, weight.shape), 0)
        if isinstance(bias := reader.node.args.get("bias"), Stored):
            model.tensor(bias.name).masked_fill_(gone, 0)
        zeroed[reader.layer] = int(np.count_nonzero(gone))
    return zeroed
