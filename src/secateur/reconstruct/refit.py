"""Solving for the weights that remain, first layer to last.

Each layer sees the inputs of the network as repaired so far, and aims at the outputs of the
dense one. So it makes up for its own lost columns and for every error before it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
from torch import Tensor

from secateur.channels.analysis import Channels, Units
from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Value
from secateur.model.module import Model
from secateur.model.origin import narrow
from secateur.reconstruct.activation_cache import activation_caches
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.graph_patterns import (
    Branch,
    find_branches,
    following_norm,
    is_rectified,
    norm_affine,
    shortcuts_first,
)
from secateur.reconstruct.regression import regress, sample_rows, wanted_rows


def refit(
    pruned: Model,
    channels: Channels,
    removed: Units,
    calibration: Calibration,
    progress: Callable[[float], None],
) -> None:
    """Repair, in place, the model that cutting `removed` left."""
    dense, generator = channels.model, calibration.generator()
    stays = ~removed[channels.unit]
    readers = {r.node.name: r for r in channels.readers if _can_refit(dense.graph, r, stays)}
    branches = find_branches(dense.graph, dense.shapes, list(readers.values()))
    reorder = partial(shortcuts_first, branches=branches)
    order = [node.name for node in reorder(dense.graph).nodes if node.name in readers]
    with activation_caches(pruned, dense, calibration, reorder) as (student, teacher):
        for done, name in enumerate(order):
            layer = _Layer(pruned, student.tensors, readers[name], stays, branches.get(name))
            envs = zip(
                student.advance(name, inclusive=False),
                teacher.advance(name, inclusive=True),
                strict=True,
            )
            layer.solve(layer.sample(envs, len(calibration), generator))
            progress((done + 1) / len(order))


def intercept_of(graph: Graph, reader: WeightedLayer) -> tuple[str, float] | None:
    """The tensor that can shift the layer's output, and the sign with which it does."""
    bias = reader.node.args.get("bias")
    if graph.is_private(bias):
        return bias.name, 1
    norm = following_norm(graph, reader)
    if norm and graph.is_private(norm["running_mean"]):
        return norm["running_mean"].name, -1
    return None


def _can_refit(graph: Graph, reader: WeightedLayer, stays: Units) -> bool:
    """A shared or computed weight cannot be solved for; the layers after it make up for it."""
    plain = reader.node.kind != "addmm" and graph.is_activation(reader.source)
    # Where heads are folded into the batch, the rows of the two models cannot be paired.
    paired = reader.rank == 1 or stays[reader.result[0]].all()
    return plain and bool(paired) and graph.is_private(reader.weight)


@dataclass(frozen=True)
class _Sample:
    """One layer at the same positions in the pruned model and in the dense one."""

    patches: Tensor
    """(groups, rows, taps, inputs), of the pruned model."""
    outputs: Tensor
    """(rows, outputs), of the dense model."""
    shortcut: Tensor | float
    dense_shortcut: Tensor | float
    env: Interpreter
    """Of the pruned model, for its tensors."""


class _Layer:
    """The regression problem of one layer of the pruned model."""

    def __init__(
        self,
        pruned: Model,
        tensors: dict[str, Tensor],
        dense: WeightedLayer,
        stays: Units,
        branch: Branch | None,
    ) -> None:
        self._graph, self._tensors, self._branch = pruned.graph, tensors, branch
        self._reader = dense.narrowed(pruned.graph, stays)
        self._norm = following_norm(pruned.graph, self._reader)
        self._weight = tensors[dense.weight.name]
        self._mask = pruned.masks.get(dense.weight.name)
        self._kept = torch.from_numpy(stays[dense.outputs]).nonzero()[:, 0].to(self._weight.device)
        # A linear that mixes tokens has a row for each channel, so rows can be cut too.
        self._kept_rows = {
            dim: torch.from_numpy(stays[axis])
            for dim, axis in enumerate(dense.result)
            if dim != dense.channel_axis % dense.rank and not stays[axis].all()
        }

    def sample(
        self,
        envs: Iterable[tuple[Interpreter, Interpreter]],
        images: int,
        generator: torch.Generator,
    ) -> _Sample:
        reader, rows = self._reader, wanted_rows(self._reader.matrix(self._weight))
        patches, outputs, ours_added, dense_added = [], [], [], []
        for ours, dense in envs:
            output = narrow(dense[Value(reader.node.name)], self._kept_rows)
            positions = output.numel() // output.shape[reader.channel_axis]
            at = sample_rows(positions, ceil(rows * ours.batch / images), generator)
            patches.append(reader.patches(ours[reader.source], self._weight, output.shape, at))
            outputs.append(reader.rows(output)[at][:, self._kept])
            if self._branch:
                ours_added.append(reader.rows(ours[self._branch.shortcut])[at])
                shortcut = narrow(dense[self._branch.shortcut], self._kept_rows)
                dense_added.append(reader.rows(shortcut)[at][:, self._kept])
        return _Sample(
            patches=torch.cat(patches, dim=1),
            outputs=torch.cat(outputs),
            shortcut=torch.cat(ours_added) if self._branch else 0.0,
            dense_shortcut=torch.cat(dense_added) if self._branch else 0.0,
            env=ours,
        )

    def solve(self, sample: _Sample) -> None:
        reader, env = self._reader, sample.env
        scale, shift, inverse = self._affine(env)
        # The layer also makes up for its shortcut's error, so that their sum comes out right.
        targets = sample.outputs + (sample.dense_shortcut - sample.shortcut) * inverse
        bias = env[reader.node.args.get("bias")]
        matrix = reader.matrix(self._weight)
        errors = self._by_group(targets if bias is None else targets - bias)
        errors = errors - sample.patches.flatten(2) @ matrix.flatten(2).mT
        if errors.norm() <= 1e-5 * targets.norm():
            return  # nothing before this layer has changed

        leeway = None
        last = self._branch.join if self._branch else self._norm or reader.node
        if is_rectified(self._graph, last):
            leeway = self._leeway(targets * scale + shift + sample.shortcut, inverse)
        intercept = intercept_of(self._graph, reader)
        mask = None if self._mask is None else reader.matrix(self._mask.to(matrix.device))
        change, offset = regress(
            sample.patches, errors, intercept=intercept is not None, mask=mask, leeway=leeway
        )
        self._weight += reader.unmatrix(change, self._weight.shape)
        if intercept:
            name, sign = intercept
            self._tensors[name] += sign * offset

    def _affine(self, env: Interpreter) -> tuple[Tensor, Tensor, Tensor]:
        """The scale and shift that follow the layer, and a safe inverse of the scale."""
        if self._norm is None:
            return torch.ones(()), torch.zeros(()), torch.ones(())
        scale, shift = norm_affine(self._norm, env)
        # A channel that the norm all but switches off would need huge weights to help.
        return scale, shift, scale / (scale.square() + 0.01 * scale.square().mean() + 1e-12)

    def _leeway(self, before_relu: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        """Where the ReLU is off, an output may rise until it comes on, and fall without limit."""
        rise = before_relu.neg().clamp_(min=0) * inverse
        fall = (before_relu < 0) * (-1e30 * inverse.sign())
        return self._by_group(torch.minimum(rise, fall)), self._by_group(torch.maximum(rise, fall))

    def _by_group(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self._reader.groups, -1).movedim(1, 0)
