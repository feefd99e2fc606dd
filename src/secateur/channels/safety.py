"""The safety net: try every cut on the real model before trusting the rules that made it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from secateur.channels.analysis import Channels, Group, Units
from secateur.channels.cutting import cut
from secateur.channels.gates import gate_hooks
from secateur.channels.scope import Frozen
from secateur.model.comparison import difference, outputs
from secateur.model.execution import run_with_hooks
from secateur.model.inputs import examples

_BATCH = 3  # not the batch size that the analysis saw


def find_faults(channels: Channels, removed: Units) -> Frozen:
    """The labels of the groups whose cut goes wrong, with what happened. Usually there are none."""
    touched = [group for group in channels.groups if removed[group].any()]
    return [
        (np.flatnonzero(channels.members(groups)[channels.unit]), f"a trial cut failed: {fault}")
        for groups, fault in _bisect(channels, removed, touched)
    ]


def _bisect(
    channels: Channels, removed: Units, groups: Sequence[Group]
) -> list[tuple[Sequence[Group], str]]:
    fault = _try_cut(channels, removed & channels.members(groups)) if groups else None
    if fault is None:
        return []
    half = len(groups) // 2
    halves = (groups[:half], groups[half:]) if half else ()
    found = [culprit for part in halves for culprit in _bisect(channels, removed, part)]
    return found or [(groups, fault)]


def _try_cut(channels: Channels, removed: Units) -> str | None:
    """The cut model must run, and equal the dense one with those channels switched off."""
    model, exact = channels.model, removed & channels.exact
    inputs, gates = examples(model.card, _BATCH), torch.from_numpy(~exact).float()
    gated = partial(run_with_hooks, model.graph, model.tensor, hooks=gate_hooks(channels, gates))
    expected = outputs(gated, inputs)
    try:
        fault = difference(expected, outputs(cut(channels, exact), inputs))
        if not fault and (exact != removed).any():
            # Norms see fewer channels now, so only the shapes can be compared.
            actual = outputs(cut(channels, removed), inputs)
            fault = difference(
                *([torch.zeros_like(t) for t in side] for side in (expected, actual))
            )
    except Exception as error:  # a wrong cut can break a kernel in any way
        return str(error).partition("\n")[0][:300]
    return fault
