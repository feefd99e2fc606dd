"""Adjusting a few layers at a time together, first to last.

A refit solves one layer at a time, so a narrowed layer goes on computing the channels that it
computed before. Here it finds the few features that serve the layers after it best. There is no
closed form through the activations between them, so this takes a few passes of Adam over the
calibration images. Each stretch aims at the dense model's value at its own end, and sees no label.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from secateur.channels.analysis import Channels, Units
from secateur.channels.tracer import Axes
from secateur.model import operators
from secateur.model.graph import INPUT, Graph, Node, Value
from secateur.model.module import Model
from secateur.model.origin import Selection, narrow
from secateur.reconstruct.activation_cache import ActivationCache, activation_caches
from secateur.reconstruct.calibration import Calibration

_LAYERS = 4  # in a stretch. Longer ones converge too slowly, and shorter ones see too little
_BATCH = 16
_RATE = 0.03  # of each tensor's root mean square
_WARMUP = 16
_HELD = 16  # one batch in this many is not learnt from, and judges the result


def refine(
    pruned: Model,
    channels: Channels,
    removed: Units,
    calibration: Calibration,
    passes: int,
    progress: Callable[[float], None],
) -> None:
    """Improve, in place, a model that has been refitted to `channels.model`."""
    dense, stays = channels.model, ~removed[channels.unit]
    # An operator that writes in place would spoil a stretch's inputs for the second pass.
    if not passes or len(calibration) <= _BATCH or any(map(operators.mutates, dense.graph.nodes)):
        return
    calibration = replace(calibration, batch_size=min(calibration.batch_size, _BATCH))
    graph, ends, generator = pruned.graph, list(block_ends(channels)), calibration.generator()
    with activation_caches(pruned, dense, calibration) as (student, teacher):
        for done, end in enumerate(ends):
            deque(teacher.advance(end, inclusive=True), 0)
            flags = [stays[axis] for axis in cast(Axes, channels.values[end])]
            kept = {dim: torch.from_numpy(flag) for dim, flag in enumerate(flags) if not flag.all()}
            stretch = BlockReconstruction(graph, student.ahead(end), student, teacher, kept)
            for share in stretch.fit(pruned.masks, passes, generator):
                progress((done + share) / len(ends))
            deque(student.advance(end, inclusive=True), 0)


def block_ends(channels: Channels) -> Iterator[str]:
    """Nodes whose result is all that the rest of the model reads, some layers apart."""
    graph, shapes = channels.model.graph, channels.model.shapes
    readers = {reader.node.name for reader in channels.readers}
    mixing = {reader.node.name for reader in channels.readers if not reader.depthwise}
    live, layers, left = {INPUT}, 0, len(mixing)
    for node in graph.nodes:
        live = (live | ({node.name} & graph.activations)) - {*graph.expiring[node.name]}
        if node.name in mixing:
            layers, left = layers + 1, left - 1
        users, value = graph.users[node.name], shapes.values[node.name]
        # Not between a layer and its norm or activation, which discard some of its error.
        settled = len(users) != 1 or users[0].name in readers
        # The head goes alone: its few outputs are too little for the layers before it to aim at.
        due = layers >= _LAYERS or (layers and left <= 1)
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if live == {node.name} and settled and due and is_float:
            yield node.name
            layers = 0


@dataclass(frozen=True)
class BlockReconstruction:
    """`student` stands before its nodes, and `teacher` behind them."""

    graph: Graph
    nodes: Sequence[Node]
    student: ActivationCache
    teacher: ActivationCache
    kept: Selection
    """Of the dense model's value at the end."""

    def fit(
        self, masks: dict[str, Tensor], passes: int, generator: torch.Generator
    ) -> Iterator[float]:
        """Gives the share that is done. Changes that fail on unseen images are taken back."""
        weights = {
            ref.name: self.student.tensors[ref.name]
            for node in self.nodes
            for ref in node.operands
            if self.graph.is_private(ref) and self.graph.roles[ref.name] == "parameter"
        }
        weights = {name: w for name, w in weights.items() if w.is_floating_point()}
        before = self._held_error()
        if not weights or before < 1e-10:
            return
        start = {name: weight.clone() for name, weight in weights.items()}
        groups = [{"params": [w], "peak": _RATE * _size(w)} for w in weights.values()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        order = self._order(passes, generator)
        for step, index in enumerate(order):
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min((step + 1) / _WARMUP, 1 - step / len(order))
            self._backward(index, list(weights.values()), before)
            optimizer.step()
            optimizer.zero_grad()
            for name in weights.keys() & masks.keys():
                weights[name] *= masks[name].to(weights[name].device)
            yield (step + 1) / len(order)
        if not self._held_error() < before:
            for name, weight in weights.items():
                weight.copy_(start[name])

    def _order(self, passes: int, generator: torch.Generator) -> list[int]:
        learnt = [index for index in range(len(self.student)) if index % _HELD]
        shuffles = (
            torch.randperm(len(learnt), generator=generator, device=generator.device).tolist()
            for _ in range(passes)
        )
        return [learnt[place] for shuffle in shuffles for place in shuffle]

    @torch.enable_grad()
    def _backward(self, index: int, weights: list[Tensor], scale: float) -> None:
        for weight in weights:
            weight.requires_grad_()
        if (error := self._error(index)).requires_grad:
            (error / scale).backward()  # so that Adam's epsilon means the same in every stretch
        for weight in weights:
            weight.requires_grad_(False)
            # Rectified inputs share a large mean, along which Adam's steps would all add up.
            if weight.ndim > 1 and weight.grad is not None:
                weight.grad -= weight.grad.mean(tuple(range(1, weight.ndim)), keepdim=True)

    def _held_error(self) -> float:
        held = range(0, len(self.student), _HELD)
        return sum(self._error(index).item() for index in held) / len(held)

    def _error(self, index: int) -> Tensor:
        frame, end = self.student[index], Value(self.nodes[-1].name)
        frame.run(self.graph, self.nodes)
        return torch.nn.functional.mse_loss(frame[end], narrow(self.teacher[index][end], self.kept))


def _size(weight: Tensor) -> float:
    return weight.square().mean().sqrt().item()
