"""Solving for the weights that remain, first layer to last.

Each layer sees the inputs of the network as repaired so far, and aims at the outputs of the
dense one. So it makes up for its own lost columns and for every error before it.
"""

from collections.abc import Callable, Iterable
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from secateur.channels.analysis import Channels, Units
from secateur.channels.readers import Reader
from secateur.model.execution import Frame
from secateur.model.graph import Graph, Stored, Value
from secateur.model.module import Model
from secateur.prune.calibration import Calibration, usual_images
from secateur.prune.followers import (
    Branch,
    find_branches,
    following_norm,
    norm_scale,
    shortcuts_first,
)
from secateur.prune.frontier import Frontier
from secateur.prune.regression import regress, sample_rows, wanted_rows


def refit(
    pruned: Model,
    channels: Channels,
    removed: Units,
    calibration: Calibration,
    progress: Callable[[float], None],
) -> None:
    """Repair, in place, the model that cutting `removed` left."""
    dense, generator = channels.model, calibration.generator()
    readers = {r.node.name: r for r in channels.readers if _can_refit(dense.graph, r)}
    branches = find_branches(dense.graph, dense.shapes, list(readers.values()))
    tensors = calibration.tensors(pruned)
    with TemporaryDirectory(prefix="secateur-refit-") as folder:
        graph, resident = shortcuts_first(pruned.graph, branches), usual_images(dense)
        student = Frontier(graph, tensors, calibration, resident, Path(folder, "pruned"))
        graph, originals = shortcuts_first(dense.graph, branches), calibration.tensors(dense)
        teacher = Frontier(graph, originals, calibration, resident, Path(folder, "dense"))
        for done, name in enumerate(node.name for node in graph.nodes if node.name in readers):
            stays = ~removed[channels.unit]
            layer = _Layer(pruned, tensors, readers[name], stays, branches.get(name))
            frames = zip(
                student.advance(name, inclusive=False),
                teacher.advance(name, inclusive=True),
                strict=True,
            )
            layer.solve(*layer.sample(frames, len(calibration), generator))
            progress((done + 1) / len(readers))
    for name, tensor in pruned.tensors().items():
        tensor.copy_(tensors[name])


def intercept_of(graph: Graph, reader: Reader) -> tuple[str, float] | None:
    """The tensor that can shift the layer's output, and the sign with which it does."""
    if _is_private(graph, bias := reader.node.args.get("bias")):
        return bias.name, 1
    norm = following_norm(graph, reader)
    if norm and _is_private(graph, norm["running_mean"]):
        return norm["running_mean"].name, -1
    return None


def _can_refit(graph: Graph, reader: Reader) -> bool:
    """A shared or computed weight cannot be solved for; the layers after it make up for it."""
    plain = reader.node.kind != "addmm" and graph.is_activation(reader.source)
    return plain and _is_private(graph, reader.weight)


def _is_private(graph: Graph, argument: object) -> bool:
    return isinstance(argument, Stored) and graph.uses[argument] == 1


class _Layer:
    """The regression problem of one layer of the pruned model."""

    def __init__(
        self,
        pruned: Model,
        tensors: dict[str, Tensor],
        dense: Reader,
        stays: Units,
        branch: Branch | None,
    ) -> None:
        self._graph, self._tensors, self._branch = pruned.graph, tensors, branch
        self._reader = dense.narrowed(pruned.graph, stays)
        self._weight = tensors[dense.weight.name]
        self._mask = pruned.masks.get(dense.weight.name)
        self._kept = torch.from_numpy(stays[dense.outputs]).nonzero()[:, 0].to(self._weight.device)

    def sample(
        self, frames: Iterable[tuple[Frame, Frame]], images: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Patches (groups, rows, taps, inputs), and the outputs (rows, outputs) wanted for them."""
        reader, rows = self._reader, wanted_rows(self._reader.matrix(self._weight))
        patches, targets = [], []
        for ours, dense in frames:
            output = dense[Value(reader.node.name)]
            positions = output.numel() // output.shape[reader.channel_axis]
            at = sample_rows(positions, ceil(rows * ours.batch / images), generator)
            patches.append(reader.patches(ours[reader.source], self._weight, output.shape, at))
            target = reader.rows(output)[at][:, self._kept]
            if (bias := reader.node.args.get("bias")) is not None:
                target -= ours[bias]
            if self._branch:
                target += self._shortcut_error(self._branch.shortcut, ours, dense, at)
            targets.append(target)
        return torch.cat(patches, dim=1), torch.cat(targets)

    def solve(self, patches: Tensor, targets: Tensor) -> None:
        reader = self._reader
        matrix = reader.matrix(self._weight)
        errors = targets.view(len(targets), reader.groups, -1).movedim(1, 0)
        errors = errors - patches.flatten(2) @ matrix.flatten(2).mT  # (groups, rows, outputs)
        if errors.norm() <= 1e-5 * targets.norm():
            return  # nothing before this layer has changed
        intercept = intercept_of(self._graph, reader)
        mask = None if self._mask is None else reader.matrix(self._mask.to(matrix.device))
        change, offset = regress(patches, errors, intercept=intercept is not None, mask=mask)
        self._weight += reader.unmatrix(change, self._weight.shape)
        if intercept:
            name, sign = intercept
            self._tensors[name] += sign * offset

    def _shortcut_error(self, shortcut: Value, ours: Frame, dense: Frame, at: Tensor) -> Tensor:
        """What the layer must add to its output so that the sum comes out right too."""
        rows = self._reader.rows
        error = rows(dense[shortcut])[at][:, self._kept] - rows(ours[shortcut])[at]
        if norm := following_norm(self._graph, self._reader):
            # A channel that the norm all but switches off would need huge weights to help.
            scale = norm_scale(norm, ours)
            error *= scale / (scale.square() + 0.01 * scale.square().mean() + 1e-12)
        return error
