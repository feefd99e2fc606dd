"""Which channels a step may remove, and how few it must leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from secateur.channels.analysis import FIXED, Channels, analyse
from secateur.channels.costs import Counts, occurrences
from secateur.channels.labels import Axis
from secateur.cost.macs import RECURRENT
from secateur.model.module import Model
from secateur.runtimes.base import SharedWidth
from secateur.spec.patterns import select
from secateur.spec.pruning import Scope

Frozen = list[tuple[Axis, str]]


def out_of_scope(channels: Channels, scope: Scope) -> Frozen:
    """The labels that `include` and `exclude` protect."""
    written = [(reader.layer, reader.outputs) for reader in channels.readers]
    readers = {layer for layer, _ in written}
    held = [
        (layer, axis)
        for layer, keys in channels.model.layers().items()
        if layer not in readers
        for key in keys
        for axis in channels.stored[key]
    ]
    names = [layer for layer, _ in written + held]
    excluded = set(select(names, scope.exclude, "exclude"))
    frozen = [(axis, f"{layer} is excluded") for layer, axis in written + held if layer in excluded]
    if scope.include is not None:
        included = set(select(names, scope.include, "include"))
        writers = [(r.layer, r.outputs) for r in channels.readers if not r.depthwise]
        writers += [
            (channels.model.layer_of(node), axis)
            for node in channels.model.graph.nodes
            if node.kind in RECURRENT
            for axis in channels.work.get(node.name, ())
        ]
        frozen += [
            (axis, f"{layer} is not included") for layer, axis in writers if layer not in included
        ]
    return frozen


def analyse_scope(model: Model, scope: Scope) -> tuple[Channels, Frozen]:
    channels = analyse(model)
    frozen = out_of_scope(channels, scope)
    return (analyse(model, frozen) if frozen else channels), frozen


@dataclass(frozen=True)
class Bounds:
    """The sizes that each group may have: `full`, or a multiple of `step` down to `floor`."""

    full: Counts
    step: Counts
    floor: Counts
    ties: Sequence[Counts] | None = None
    """Where groups may only shrink together: for each such set, the least that it can lose."""

    @classmethod
    def of(
        cls, channels: Channels, align: int = 1, shared: Sequence[SharedWidth] | None = None
    ) -> "Bounds":
        full = np.array([group.size for group in channels.groups], np.int64)
        lanes = np.array([len(group) for group in channels.groups], np.int64)
        written = occurrences(channels, [r.outputs for r in channels.readers]).tocsc()
        # A unit that is 64 channels wide, such as a head, is aligned already.
        widths = [gcd(*run) for run in np.split(written.data, written.indptr[1:-1])][: len(full)]
        step = np.lcm(lanes, align // np.gcd(align, np.array(widths, np.int64)))
        if shared is None:
            return cls(full, step, np.minimum(full, step) * _required_groups(channels))
        floor, ties = full.copy(), []
        for width in shared:
            axes = [channels.stored[key][axis] for key, axis in width]
            inside = occurrences(channels, axes).sum(0) > 0
            if all((channels.unit[axis] != FIXED).all() for axis in axes):
                # An odd width cannot be aligned and also shrink in proportion.
                steps = np.where(full % step, lanes, step)
                ties.append(inside * full // np.gcd.reduce((full // steps)[inside]))
                floor[inside] = ties[-1][inside]
        return cls(full, step, floor, ties)


def _required_groups(channels: Channels) -> np.ndarray:
    """A mask of the groups that must keep some units, so that no tensor axis becomes empty."""
    exposed = [axis for axis in channels.axes if (channels.unit[axis] != FIXED).all()]
    holds = occurrences(channels, sorted(exposed, key=len))
    required = np.zeros(len(channels.groups), bool)
    for groups in np.split(holds.indices, holds.indptr[1:-1]):
        if len(groups) and not required[groups].any():
            required[groups[0]] = True
    return required
