"""The `analyze` step: what a model is made of, and what pruning could do with it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING
from decimal import Context as Rounding

import numpy as np

from secateur.channels.analysis import FIXED, Channels
from secateur.channels.columns import columns, weights_of
from secateur.channels.costs import costs
from secateur.channels.labels import Axis
from secateur.cost.macs import node_macs
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.prune.scope import Bounds, analyse_scope
from secateur.spec.pruning import Analyze, AnalyzeResult, Columns, GroupReport, LayerReport
from secateur.train.context import Context


def analyze(model: Model, step: Analyze, context: Context) -> tuple[Model, AnalyzeResult]:
    channels, _ = analyse_scope(model, step)
    return model, AnalyzeResult(
        layers=layer_reports(channels),
        groups=group_reports(channels),
        frozen_macs=frozen_macs(channels),
        smallest_budget=smallest_budget(channels, Bounds.of(channels, step.align or 1)),
    )


def smallest_budget(channels: Channels, bounds: Bounds) -> dict[str, float]:
    """Rounded up, so that asking for exactly this works."""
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
    """Channels by the layers that write them and, where they are frozen, by the reason."""
    labels = channels.labels
    writers: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for reader in {reader.layer: reader for reader in channels.readers}.values():
        for root in labels.find(reader.outputs).tolist():
            writers[root][reader.layer] += 1
    members: dict[tuple[tuple[str, ...], str | None], list[int]] = defaultdict(list)
    for root, layers in writers.items():
        reason = None if channels.unit[root] != FIXED else labels.reason(root) or _INPUT
        members[tuple(layers), reason].append(root)

    group_of = np.full(labels.count, -1)
    for index, roots in enumerate(members.values()):
        group_of[roots] = index

    def touched(axes: Iterable[Axis]) -> set[int]:
        return {int(g) for axis in axes for g in np.unique(group_of[labels.find(axis)])} - {-1}

    def shares(terms: Sequence[tuple[float, Sequence[Axis]]]) -> list[float]:
        totals = [0.0] * len(members)
        for cost, axes in terms:
            untouched = defaultdict[int, float](lambda: 1.0)
            for axis in axes:
                held = group_of[labels.find(axis)]
                for group in touched([axis]):
                    untouched[group] *= float(np.mean(held != group))
            for group, share in untouched.items():
                totals[group] += cost * (1 - share)
        whole = max(1, sum(cost for cost, _ in terms))
        return [total / whole for total in totals]

    readers = defaultdict[int, dict[str, None]](dict)
    for reader in channels.readers:
        for group in touched([reader.inputs]):
            readers[group][reader.layer] = None
    macs, params = (shares(cost.terms) for cost in costs(channels).values())
    return tuple(
        GroupReport(
            layers=layers,
            readers=tuple(readers[index]),
            width=sum(writers[root][layers[0]] for root in roots),
            macs_share=macs[index],
            params_share=params[index],
            frozen=reason,
        )
        for index, ((layers, reason), roots) in enumerate(members.items())
    )


_INPUT = "no layer's filters make them"
