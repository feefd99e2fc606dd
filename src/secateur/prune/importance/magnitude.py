"""Magnitude importance, with no data. Unlike Li et al. (2017): L2 norms, and of columns too."""

import numpy as np
from torch import Tensor

from secateur.channels.analysis import Channels
from secateur.channels.columns import column_squares, input_norms, recurrent_matrices, weights_of
from secateur.channels.costs import costs
from secateur.channels.labels import Axis
from secateur.channels.scope import Bounds
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Interpreter
from secateur.prune.allocation import FixedScores, Losses, with_scarcity
from secateur.reconstruct.graph_patterns import following_norm, norm_affine


def score_by_magnitude(channels: Channels) -> FixedScores:
    """Score each unit by the norm of its filters times the norm of its columns.

    Scales differ arbitrarily between layers, so scores are normalised within each group. Groups
    then shrink evenly, except where some of their units are far weaker than the rest.
    """
    weights = weights_of(channels.model)
    written, read = np.zeros(channels.count), np.zeros(channels.count)
    for reader in channels.readers:
        if channels.model.graph.is_activation(reader.weight):
            continue
        written += _relative(channels, reader.outputs, _filter_norms(channels, reader, weights))
        if not reader.depthwise:
            read += _relative(channels, reader.inputs, input_norms(reader, weights[reader.weight]))
    for _, weight in recurrent_matrices(channels):
        squares = column_squares(weights[weight])
        read += channels.total(channels.stored[weight.name][1], squares / (squares.mean() or 1))
    filtered = np.zeros(channels.count, bool)
    for reader in channels.readers:
        filtered[channels.unit[reader.outputs]] = True
    written[~filtered] = 1  # a recurrent layer's units go by their columns alone
    losses = np.sqrt(written * read)
    savings = costs(channels)["macs"].savings(Bounds.of(channels).full)
    for group, saving in zip(channels.groups, savings, strict=True):
        losses[group] *= saving / (losses[group].mean() or 1)
    return FixedScores(with_scarcity(channels, losses))


def _filter_norms(channels: Channels, reader: WeightedLayer, weights: Interpreter) -> Tensor:
    """Squared filter norms, including the scale of a following batch norm."""
    norms = reader.matrix(weights[reader.weight]).square().sum((2, 3)).flatten().double()
    if norm := following_norm(channels.model.graph, reader):
        norms *= norm_affine(norm, weights)[0].square()
    return norms


def _relative(channels: Channels, axis: Axis, norms: Tensor) -> Losses:
    return channels.total(axis, norms.cpu().numpy() / (float(norms.mean()) or 1))
