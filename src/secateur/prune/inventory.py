"""The `analyze` step: a model's layers and channel groups, and how far it can be pruned."""

from collections import defaultdict
from decimal import ROUND_CEILING
from decimal import Context as Rounding

import numpy as np
from numpy.typing import NDArray

from secateur.channels.analysis import FIXED, Channels
from secateur.channels.columns import columns, weights_of
from secateur.channels.costs import Cost, costs
from secateur.channels.profiler import Profiler
from secateur.channels.scope import Bounds, analyse_scope
from secateur.context import Context
from secateur.cost.macs import node_macs
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.spec.pruning import Analyze, AnalyzeResult, Columns, GroupReport, LayerReport


def analyze(model: Model, step: Analyze, context: Context) -> tuple[Model, AnalyzeResult]:
    channels, _ = analyse_scope(model, step)
    align = Profiler(model, context).align(step.align, measured=False)
    return model, AnalyzeResult(
        layers=layer_reports(channels),
        groups=group_reports(channels),
        frozen_macs=frozen_macs(channels),
        smallest_budget=smallest_budget(channels, Bounds.of(channels, align)),
    )


def smallest_budget(channels: Channels, bounds: Bounds) -> dict[str, float]:
    """The least MACs and parameter shares that pruning can reach, rounded up to be attainable."""
    upward = Rounding(prec=4, rounding=ROUND_CEILING)
    shares = {unit: cost.share(bounds.floor) for unit, cost in costs(channels).items()}
    return {unit: float(upward.create_decimal(str(share))) for unit, share in shares.items()}


def frozen_macs(channels: Channels) -> float:
    macs = node_macs(channels.model)
    frozen = sum(
        count
        for name, count in macs.items()
        if not any(channels.unit[axis].any() for axis in channels.work.get(name, ()))
    )
    return frozen / max(1, sum(macs.values()))


def layer_reports(channels: Channels) -> tuple[LayerReport, ...]:
    model = channels.model
    weights, macs = weights_of(model), defaultdict[str, int](int)
    for name, count in node_macs(model).items():
        macs[model.layer_of(model.graph.by_name[name])] += count
    reports = []
    for name, layer in columns(channels).items():
        reader, norms = layer.parts[0][0], layer.norms(weights)
        own = {ref for ref in reader.node.operands if isinstance(ref, Stored)} | {reader.weight}
        reports.append(
            LayerReport(
                name=name,
                operator=reader.node.kind,
                in_channels=len(reader.inputs),
                out_channels=len(reader.outputs),
                macs=macs[name],
                params=sum(weights[ref].numel() for ref in own),
                columns=Columns(
                    width=len(norms),
                    live=int(norms.count_nonzero()),
                    min_norm=float(norms.min()),
                    mean_norm=float(norms.mean()),
                    max_norm=float(norms.max()),
                ),
            )
        )
    return tuple(reports)


def group_reports(channels: Channels) -> tuple[GroupReport, ...]:
    """Report channels grouped by the layers that write them, and by why they are frozen."""
    labels = channels.labels
    members = _members(channels)
    group_of = np.full(labels.count, -1)
    for index, roots in enumerate(members.values()):
        group_of[roots] = index
    group_of = group_of[labels.find(np.arange(labels.count))]

    readers = defaultdict[int, dict[str, None]](dict)
    for reader in channels.readers:
        for group in np.unique(group_of[reader.inputs]):
            readers[group][reader.layer] = None
    outputs = {reader.layer: reader.outputs for reader in channels.readers}
    shares = {unit: _shares(cost, group_of) for unit, cost in costs(channels).items()}
    return tuple(
        GroupReport(
            layers=layers,
            readers=tuple(readers[index]),
            width=int(np.sum(group_of[outputs[layers[0]]] == index)),
            macs_share=shares["macs"][index],
            params_share=shares["params"][index],
            frozen=reason,
        )
        for index, (layers, reason) in enumerate(members)
    )


def _members(channels: Channels) -> dict[tuple[tuple[str, ...], str | None], list[int]]:
    """The root labels that share their writers and their reason for being frozen."""
    writers = defaultdict[int, dict[str, None]](dict)
    for reader in channels.readers:
        for root in channels.labels.find(reader.outputs).tolist():
            writers[root][reader.layer] = None
    members = defaultdict(list)
    for root, layers in writers.items():
        frozen = channels.unit[root] == FIXED
        reason = (channels.labels.reason(root) or "no filter makes them") if frozen else None
        members[tuple(layers), reason].append(root)
    return members


def _shares(cost: Cost, group_of: NDArray[np.int64]) -> dict[int, float]:
    """For each group, the share of the cost that would go if all of it went."""
    shares = defaultdict[int, float](float)
    for dense, axes in cost.terms:
        left = defaultdict[int, float](lambda: 1.0)
        for axis in axes:
            for group, count in zip(*np.unique(group_of[axis], return_counts=True), strict=True):
                left[group] *= 1 - count / len(axis)
        for group, share in left.items():
            shares[group] += (1 - share) * dense / cost.dense
    return shares
