"""Layer-wise reconstruction by least squares, first layer to last (He, Zhang and Sun, 2017).

Each layer sees the student's inputs as repaired so far, and aims at the teacher's outputs. So it
makes up for its own edit and for every error before it. Unlike the paper, it solves for the change
of the weights under a ridge, and ignores errors that a following ReLU hides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

import torch
from torch import Tensor

from secateur.channels.weighted_layers import WeightedLayer
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Value
from secateur.model.inputs import real_positions
from secateur.model.module import Model
from secateur.model.origin import Selection, narrow
from secateur.model.products import product
from secateur.reconstruct.activation_cache import activation_caches
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.graph_patterns import (
    Branch,
    find_branches,
    following_norm,
    intercept_of,
    is_rectified,
    norm_affine,
    shortcuts_first,
)
from secateur.reconstruct.regression import regress, sample_rows, wanted_rows

_WIDE = 1024  # columns


def refit(
    student: Model,
    teacher: Model,
    correspondence: Correspondence,
    layers: Sequence[WeightedLayer],
    calibration: Calibration,
    progress: Callable[[float], None],
) -> None:
    """Solve, in place, for those of the student's `layers` that have a target."""
    generator = calibration.generator()
    solvable = {
        layer.node.name: layer
        for layer in layers
        if correspondence.matches(layer.node.name, student, teacher)
        and _can_refit(student.graph, layer, correspondence)
    }
    twins = [replace(layer, node=teacher.graph.by_name[name]) for name, layer in solvable.items()]
    ours = find_branches(student.graph, student.shapes, list(solvable.values()))
    theirs = find_branches(teacher.graph, teacher.shapes, twins)
    branches = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    graphs = (
        shortcuts_first(student.graph, {name: ours[name] for name in branches}),
        shortcuts_first(teacher.graph, {name: theirs[name] for name in branches}),
    )
    order = [node.name for node in graphs[0].nodes if node.name in solvable]
    with activation_caches(student, teacher, calibration, graphs) as (before, targets):
        for done, name in enumerate(order):
            kept = correspondence.kept.get(name, {})
            layer, branch = solvable[name], branches.get(name)
            taps = _free_taps(layer, student, teacher)
            problem = _Regression(student, before.tensors, layer, kept, branch, taps)
            envs = zip(
                before.advance(name, inclusive=False),
                targets.advance(name, inclusive=True),
                strict=True,
            )
            problem.solve(problem.sample(envs, len(calibration), generator))
            progress((done + 1) / len(order))


def _can_refit(graph: Graph, layer: WeightedLayer, correspondence: Correspondence) -> bool:
    """A shared or computed weight cannot be solved for; the layers after it make up for it."""
    plain = layer.node.kind != "addmm" and graph.is_activation(layer.source)
    # Where heads are folded into the batch, the rows of the two models cannot be paired.
    paired = layer.rank == 1 or 0 not in correspondence.kept.get(layer.node.name, {})
    return plain and paired and graph.is_private(layer.weight)


def _free_taps(layer: WeightedLayer, student: Model, teacher: Model) -> slice:
    """The positions of the kernel that are solved for.

    A wide layer that has lost no input has only earlier errors to correct. The centre of its kernel
    does that for a fraction of the time, and overfits less.
    """
    if layer.convolves and not layer.transposed:
        ours = student.shapes[layer.weight].shape
        theirs = teacher.shapes[teacher.graph.by_name[layer.node.name]["weight"]].shape
        if ours[1:] == theirs[1:] and prod(ours[1:]) > _WIDE and prod(ours[2:]) % 2:
            return slice(prod(ours[2:]) // 2, prod(ours[2:]) // 2 + 1)
    return slice(None)


@dataclass(frozen=True)
class _Sample:
    """One layer at the same positions in the student and in the teacher."""

    patches: Tensor
    """(groups, rows, taps, inputs), of the student, at the taps that are solved for."""
    products: Tensor
    """(groups, rows, outputs): what the student's weights give now."""
    outputs: Tensor
    """(rows, outputs), of the teacher."""
    shortcut: Tensor | float
    dense_shortcut: Tensor | float
    env: Interpreter
    """Of the student, for its tensors."""


class _Regression:
    """The least-squares problem of one layer of the student."""

    def __init__(
        self,
        student: Model,
        tensors: dict[str, Tensor],
        layer: WeightedLayer,
        kept: Selection,
        branches: tuple[Branch, Branch] | None,
        taps: slice,
    ) -> None:
        self._taps = taps
        self._graph, self._tensors, self._reader = student.graph, tensors, layer
        self._branch = branches[0] if branches else None
        self._teacher_branch = branches[1] if branches else None
        self._norm = following_norm(student.graph, layer)
        self._weight = tensors[layer.weight.name]
        self._mask = student.masks.get(layer.weight.name)
        self._shape = student.shapes[Value(layer.node.name)].shape
        # Channels are picked after the rows are sampled, which spares a copy of the activations.
        # A linear that mixes tokens has a row for each channel, so rows can be cut too.
        self._kept_rows = dict(kept)
        channels = self._kept_rows.pop(layer.channel_axis % layer.rank, None)
        self._kept = slice(None) if channels is None else channels.to(self._weight.device)

    def sample(
        self,
        envs: Iterable[tuple[Interpreter, Interpreter]],
        images: int,
        generator: torch.Generator,
    ) -> _Sample:
        reader, matrix = self._reader, self._reader.matrix(self._weight)
        rows, weights = wanted_rows(matrix[:, :, self._taps]), matrix.flatten(2).mT
        patches, products, outputs, ours_added, dense_added = [], [], [], [], []
        for ours, dense in envs:
            output = narrow(dense[Value(reader.node.name)], self._kept_rows)
            positions = output.numel() // output.shape[reader.channel_axis]
            real = real_positions(ours.mask, output.shape, self._shape, reader.channel_axis)
            real = None if real is None else reader.rows(real)[:, 0]
            at = sample_rows(positions, ceil(rows * ours.batch / images), generator, real)
            whole = reader.patches(ours[reader.source], self._weight, output.shape, at)
            patches.append(whole[:, :, self._taps].contiguous())
            products.append(product(whole.flatten(2), weights))
            outputs.append(reader.rows(output)[at][:, self._kept])
            if self._branch and self._teacher_branch:
                ours_added.append(reader.rows(ours[self._branch.shortcut])[at])
                shortcut = narrow(dense[self._teacher_branch.shortcut], self._kept_rows)
                dense_added.append(reader.rows(shortcut)[at][:, self._kept])
        return _Sample(
            patches=torch.cat(patches, dim=1),
            products=torch.cat(products, dim=1),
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
        errors = errors - sample.products
        if errors.norm() <= 1e-5 * targets.norm():
            return  # nothing before this layer has changed

        leeway = None
        last = self._branch.join if self._branch else self._norm or reader.node
        if is_rectified(self._graph, last):
            leeway = self._leeway(targets * scale + shift + sample.shortcut, inverse)
        intercept = intercept_of(self._graph, reader)
        mask = None if self._mask is None else reader.matrix(self._mask.to(matrix.device))
        mask = None if mask is None else mask[:, :, self._taps]
        change, offset = regress(
            sample.patches,
            errors,
            intercept=intercept is not None,
            convolves=reader.convolves,
            mask=mask,
            leeway=leeway,
        )
        whole = torch.zeros_like(matrix)
        whole[:, :, self._taps] = change
        self._weight += reader.unmatrix(whole, self._weight.shape)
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
