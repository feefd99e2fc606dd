"""Block-wise reconstruction, as BRECQ (Li et al., 2021) does for quantisation.

A layer-wise refit leaves a narrowed layer computing the channels that it computed before. Fitting
a few layers together lets it find the features that serve the later ones best. There is no closed
form through the activations between them, so this takes a few passes of Adam. Each block aims at
the teacher's value at its own end, by plain squared error, and sees no label.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from secateur.channels.weighted_layers import WeightedLayer
from secateur.model import operators
from secateur.model.graph import Node, Stored, Value
from secateur.model.inputs import real_positions
from secateur.model.module import Model
from secateur.reconstruct.activation_cache import ActivationCache, activation_caches
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence

_LAYERS = 4  # in a block. Longer ones converge too slowly, and shorter ones see too little
_BATCH = 16
_RATE = 0.03  # of each tensor's root mean square
_WARMUP = 16
_DISPARITY = 10  # a head's row that is this many times smaller than another has a scale of its own
_HELD = 16  # one batch in this many is not learnt from, and judges the result


def reconstruct_blocks(
    student: Model,
    teacher: Model,
    correspondence: Correspondence,
    layers: Sequence[WeightedLayer],
    calibration: Calibration,
    passes: int,
    progress: Callable[[float], None],
) -> None:
    """Improve, in place, a student that has been refitted."""
    # An operator that writes in place would spoil a block's inputs for the second pass.
    if not passes or len(calibration) <= _BATCH or any(map(operators.mutates, teacher.graph.nodes)):
        return
    calibration = replace(calibration, batch_size=min(calibration.batch_size, _BATCH))
    matches = partial(correspondence.matches, student=student, teacher=teacher)
    ends, generator = list(block_ends(student, layers, matches)), calibration.generator()
    with activation_caches(student, teacher, calibration) as (inputs, targets):
        for done, end in enumerate(ends):
            deque(targets.advance(end, inclusive=True), 0)
            block = BlockReconstruction(student, inputs.ahead(end), inputs, targets, correspondence)
            for share in block.fit(student.masks, passes, generator):
                progress((done + share) / len(ends))
            deque(inputs.advance(end, inclusive=True), 0)


def block_ends(
    model: Model, weighted: Sequence[WeightedLayer], matches: Callable[[str], bool]
) -> Iterator[str]:
    """Nodes with a target whose result is the only feature that the rest of the model reads."""
    graph, shapes = model.graph, model.shapes
    readers = {layer.node.name for layer in weighted}
    mixing = {w.node.name for w in weighted if not w.depthwise and matches(w.node.name)}
    features: set[str] = set()  # not the inputs, or a mask made from them, which no edit changes
    live: set[str] = set()
    layers, left = 0, len(mixing)
    for node in graph.nodes:
        learnt = any(
            isinstance(ref, Stored) and graph.roles[ref.name] == "parameter"
            for ref in node.operands
        )
        if node.name in graph.activations and (
            learnt or node.name in readers or features & {*node.sources}
        ):
            features.add(node.name)
            live.add(node.name)
        live -= {*graph.expiring[node.name]}
        if node.name in mixing:
            layers, left = layers + 1, left - 1
        users, value = graph.users[node.name], shapes.values[node.name]
        # Not between a layer and its norm or activation, which discard some of its error.
        settled = len(users) != 1 or users[0].name in readers
        # The head goes alone: its few outputs are too little for the layers before it to aim at.
        due = layers >= _LAYERS or (layers and left <= 1)
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if live == {node.name} and settled and due and is_float and matches(node.name):
            yield node.name
            layers = 0


@dataclass(frozen=True)
class BlockReconstruction:
    """`student` caches the block's inputs, and `teacher` its target outputs."""

    model: Model
    nodes: Sequence[Node]
    student: ActivationCache
    teacher: ActivationCache
    correspondence: Correspondence

    def fit(
        self, masks: dict[str, Tensor], passes: int, generator: torch.Generator
    ) -> Iterator[float]:
        """Yields the share that is done. A change that fails on held-out batches is undone."""
        weights = {
            ref.name: self.student.tensors[ref.name]
            for node in self.nodes
            for ref in node.operands
            if self.model.graph.is_private(ref) and self.model.graph.roles[ref.name] == "parameter"
        }
        weights = {name: w for name, w in weights.items() if w.is_floating_point()}
        before = self._held_error()
        if not weights or before < 1e-10:
            return
        start = {name: weight.clone() for name, weight in weights.items()}
        groups = [{"params": [w], "peak": _RATE * _size(w)} for w in weights.values()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        order, shares = self._order(passes, generator), self._row_shares(weights)
        for step, index in enumerate(order):
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min((step + 1) / _WARMUP, 1 - step / len(order))
            self._backward(index, list(weights.values()), before)
            earlier = {name: weights[name].clone() for name in shares}
            optimizer.step()
            for name, share in shares.items():
                weights[name].copy_(earlier[name] + share * (weights[name] - earlier[name]))
            optimizer.zero_grad()
            for name in weights.keys() & masks.keys():
                weights[name] *= masks[name].to(weights[name].device)
            yield (step + 1) / len(order)
        if not self._held_error() < before:
            for name, weight in weights.items():
                weight.copy_(start[name])

    def _row_shares(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """For a head whose outputs differ in scale, the share of a step that each row takes.

        Adam moves every weight alike, which would drown a regressor's small columns.
        """
        graph = self.model.graph
        head = next((n for n in reversed(graph.nodes) if n.args.get("weight") is not None), None)
        if head is None or head not in self.nodes or head["weight"].name not in weights:
            return {}
        sizes = weights[head["weight"].name].unsqueeze(-1).flatten(1).norm(dim=1)
        shares = torch.where(_DISPARITY * sizes < sizes.max(), sizes / sizes.max(), 1)
        tensors = (ref.name for ref in head.operands if ref.name in weights)
        return {
            name: shares.view(-1, *[1] * (weights[name].ndim - 1))
            for name in tensors
            if len(weights[name]) == len(shares) and shares.min() < 1
        }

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
            (error / scale).backward()  # so that Adam's epsilon means the same in every block
        for weight in weights:
            weight.requires_grad_(False)
            # Rectified inputs share a large mean, along which Adam's steps would all add up.
            if weight.ndim > 1 and weight.grad is not None:
                weight.grad -= weight.grad.mean(tuple(range(1, weight.ndim)), keepdim=True)

    def _held_error(self) -> float:
        held = range(0, len(self.student), _HELD)
        return sum(self._error(index).item() for index in held) / len(held)

    def _error(self, index: int) -> Tensor:
        env, end = self.student[index], Value(self.nodes[-1].name)
        env.run(self.model.graph, self.nodes)
        ours, theirs = env[end], self.correspondence.target(end.name, self.teacher[index][end])
        if (real := real_positions(env.mask, ours.shape, self.model.shapes[end].shape)) is not None:
            ours, theirs = ours[real[..., 0]], theirs[real[..., 0]]
        return torch.nn.functional.mse_loss(ours, theirs)


def _size(weight: Tensor) -> float:
    return weight.square().mean().sqrt().item()
