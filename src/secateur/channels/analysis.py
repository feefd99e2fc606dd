"""Dependency analysis: which channels of a graph can be cut, and which must be cut together.

As in DepGraph (Fang et al., 2023), but by index instead of by layer. A *unit* is a set of labels
that go together: one channel of a residual stream in every layer that touches it, or one attention
head. Units that appear in the same axes cost the same, and form a *group*.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np
from numpy.typing import NDArray

from secateur.channels.labels import Axis, Labels
from secateur.channels.rules import rule_for
from secateur.channels.tracer import Axes, Rewrite, Tracer
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.module import Model

Units = NDArray[np.bool_]
"""A set of units, as a boolean mask."""

FIXED = 0
"""The unit of every label that cannot be cut. It belongs to no group."""

Group = NDArray[np.int64]
"""Unit ids, (lanes, units in a lane). A lane is one group of a grouped layer; all stay equal."""


@dataclass(frozen=True)
class Channels:
    """The result of `analyse`: a model's units and groups, and the layers that touch them."""

    model: Model
    labels: Labels
    unit: NDArray[np.int64]
    """The unit of each label. `unit[axis]` gives the unit at each index of an axis."""
    groups: Sequence[Group]
    exact: Units
    """Units in no statistic (such as a LayerNorm's): cutting one equals zeroing its columns."""
    readers: Sequence[WeightedLayer]
    stored: Mapping[str, Axes]
    values: Mapping[str, Axes | list[Axes]]
    axes: Sequence[Axis]
    """Every axis of any tensor that holds a unit."""
    rewrites: Mapping[str, Rewrite]
    work: Mapping[str, Sequence[Axis]]

    @property
    def count(self) -> int:
        """The number of units, including `FIXED`."""
        return len(self.exact)

    def members(self, groups: Iterable[Group]) -> Units:
        units = np.zeros(self.count, bool)
        for group in groups:
            units[group] = True
        return units

    def total(self, axis: Axis, values: NDArray[np.floating]) -> NDArray[np.float64]:
        """For each unit, the sum of `values` over the indices of `axis` that it holds."""
        return np.asarray(np.bincount(self.unit[axis], values, self.count), np.float64)


def analyse(model: Model, frozen: Iterable[tuple[Axis, str]] = ()) -> Channels:
    """Analyse `model`. `frozen` adds labels to pin, taken from an earlier analysis of it."""
    t = Tracer(model)
    for node in model.graph.nodes:
        t.values[node.name] = rule_for(node)(t, node)
    for output in model.graph.outputs:
        t.pin(t.axes(output), "they are outputs of the model")
    labels = t.labels
    labels.settle_folds()
    for axis, reason in frozen:
        labels.pin(axis, reason)

    axes = [axis for axis in _distinct_axes(t) if _cuttable(labels, axis).any()]
    lanes = _settle_balances(t, axes)
    pooled = _roots(labels, t.pooled)
    read = _roots(labels, [reader.inputs for reader in t.readers if not reader.depthwise])
    labels.pin(np.setdiff1d(pooled, read), "only a statistic over all of them is used")

    everything = np.arange(labels.count)
    cuttable = _cuttable(labels, everything)
    roots, places = np.unique(labels.find(everything[cuttable]), return_inverse=True)
    unit = np.full(labels.count, FIXED)
    unit[cuttable] = places + 1
    exact = np.ones(len(roots) + 1, bool)
    exact[unit[pooled]] = False
    groups = [unit[group] for group in _groups(labels, roots, axes, lanes)]
    return Channels(
        model, labels, unit, groups, exact, t.readers, t.stored, t.values, axes, t.rewrites, t.work
    )


def _cuttable(labels: Labels, axis: Axis) -> NDArray[np.bool_]:
    return labels.free(axis) & labels.written(axis)


def _roots(labels: Labels, axes: Sequence[Axis]) -> Axis:
    return np.unique(labels.find(np.concatenate([np.empty(0, np.int64), *axes])))


def _distinct_axes(t: Tracer) -> Iterable[Axis]:
    tensors = list(t.stored.values())
    for value in t.values.values():
        tensors += value if isinstance(value, list) else [value]
    return {id(axis): axis for axes in tensors for axis in axes}.values()


def _signatures(labels: Labels, axes: Sequence[Axis]) -> NDArray[np.uint64]:
    """For each root label, a hash of its count in each axis. Equal hashes mean one group."""
    signatures = np.zeros(labels.count, np.uint64)
    keys = np.random.default_rng(0).integers(2**64, size=len(axes), dtype=np.uint64)
    for axis, key in zip(axes, keys, strict=True):
        np.add.at(signatures, labels.find(axis), key)
    return signatures


def _settle_balances(t: Tracer, axes: Sequence[Axis]) -> list[Axis]:
    """Resolve the axes whose blocks must stay equally wide, as in a grouped convolution.

    An axis of interchangeable units is returned as (lanes, labels in a lane), and its blocks may
    lose different indices. In any other, all blocks lose the same: valid, but with less choice.
    """
    labels, waiting = t.labels, [(axis, blocks) for axis, blocks in t.balances if blocks > 1]
    while waiting:
        signatures = _signatures(labels, axes)
        runs: dict[bytes, list[tuple[Axis, int]]] = defaultdict(list)
        for axis, blocks in waiting:
            runs[labels.find(axis).tobytes()].append((axis, blocks))
        roots = [labels.find(run[0][0]) for run in runs.values()]
        claims = np.bincount(np.concatenate(roots))
        plain = [
            (claims[run] == 1).all()
            and _cuttable(labels, run).all()
            and not np.ptp(signatures[run])
            for run in roots
        ]
        if all(plain):
            counts = [lcm(*(blocks for _, blocks in run)) for run in runs.values()]
            return [run.reshape(count, -1) for run, count in zip(roots, counts, strict=True)]
        waiting = []
        for run, is_plain in zip(runs.values(), plain, strict=True):
            if is_plain:
                waiting += run
            else:
                for axis, blocks in run:
                    labels.tie_blocks(axis, blocks)
    return []


def _groups(labels: Labels, roots: Axis, axes: Sequence[Axis], lanes: list[Axis]) -> list[Axis]:
    lanes = [run for run in lanes if labels.free(run.ravel()).all()]
    loose = np.setdiff1d(roots, _roots(labels, [run.ravel() for run in lanes]))
    alike = defaultdict(list)
    for root, signature in zip(loose, _signatures(labels, axes)[loose], strict=True):
        alike[signature].append(root)
    return sorted([*lanes, *(np.array([run]) for run in alike.values())], key=np.min)
