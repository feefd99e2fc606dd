"""What of a model stays within the range of float16: from 6e-8 to 65,504."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from secateur.model.execution import Hook, Interpreter, run_with_hooks
from secateur.model.graph import Node, Stored, leaves, map_leaves
from secateur.model.inputs import Inputs, examples
from secateur.model.module import Model

_LOST = 0.01  # of a row's or a column's norm. Rounding alone takes 0.0003
_WEIGHTS_ERROR, _ARITHMETIC_ERROR = 0.01, 0.05  # of an output's norm
_MASKING = 1e30  # beyond this a value stands for infinity, and the file clamps it
_LARGEST = torch.finfo(torch.float16).max


class HalfRange:
    """Judges by the outputs on some `batches`, or with none on random inputs.

    Tiny weights alone say little: most belong to dead channels, and some read huge inputs.
    """

    def __init__(self, model: Model, batches: list[Inputs]) -> None:
        self._model, self._tensors, self._real = model, model.tensors(), bool(batches)
        self._batches = batches or [examples(model.card, 2)]
        self._harmless: dict[str, bool] = {}

    def fit(self, names: Iterable[str]) -> list[str]:
        """Those of the tensors that float16 can hold."""
        finite = [name for name in names if self._tensors[name].half().isfinite().all()]
        doubtful = [n for n in finite if n not in self._harmless and _underflows(self._tensors[n])]
        if not self._real:  # random inputs do not show that real ones are in large units
            self._harmless |= dict.fromkeys(self._first_weights.intersection(doubtful), False)
        self._sift([name for name in doubtful if name not in self._harmless])
        return [name for name in finite if self._harmless.get(name, True)]

    @cached_property
    def holds_arithmetic(self) -> bool:
        """Whether the outputs survive when every input, weight and result is float16."""

        def in_half(env: Interpreter, node: Node) -> Any:
            return _rounded(env.call(node))

        if len(self.fit(self._tensors)) < len(self._tensors):
            return False
        hooks = {node.name: in_half for node in self._model.graph.nodes if not node.in_place}
        found = self._run(_rounded(self._tensors), _rounded(self._batches), hooks)
        return self._error(found) <= _ARITHMETIC_ERROR

    def _sift(self, names: list[str]) -> None:
        """Try them all at once, and halve the list only where that does harm."""
        if not names:
            return
        tensors = self._tensors | {name: _rounded(self._tensors[name]) for name in names}
        harmless = self._error(self._run(tensors, self._batches)) <= _WEIGHTS_ERROR
        if harmless or len(names) == 1:
            self._harmless |= dict.fromkeys(names, harmless)
        else:
            self._sift(names[::2])
            self._sift(names[1::2])

    @cached_property
    def _first_weights(self) -> set[str]:
        """Those that read float inputs before any norm has brought them to a known scale."""
        graph, weights = self._model.graph, set[str]()
        raw = {each.name for each in self._model.card.signature if each.dtype == "float32"}
        if self._model.card.mean or self._model.card.std:
            return weights
        for node in graph.nodes:
            if not raw.isdisjoint(node.sources) and "norm" not in node.kind:
                stored = {ref.name for ref in node.operands if isinstance(ref, Stored)}
                weights |= stored
                if not any(self._tensors[name].ndim > 1 for name in stored):
                    raw.add(node.name)
        return weights

    @cached_property
    def _exact(self) -> list[Tensor]:
        return self._run(self._tensors, self._batches)

    @torch.no_grad()
    def _run(
        self,
        tensors: Mapping[str, Tensor],
        batches: list[Inputs],
        hooks: Mapping[str, Hook] | None = None,
    ) -> list[Tensor]:
        graph, stored = self._model.graph, tensors.__getitem__
        outputs = [run_with_hooks(graph, stored, *inputs, hooks=hooks) for inputs in batches]
        return [x for x in leaves(outputs) if x is not None and x.is_floating_point()]

    def _error(self, found: list[Tensor]) -> float:
        """The worst output's; of a few columns, which may have scales of their own, the worst's."""
        errors = [0.0]
        for ours, theirs in zip(found, self._exact, strict=True):
            kept = theirs.abs() < _MASKING
            ours, theirs = ours.where(kept, 0).double(), theirs.where(kept, 0).double()
            axis = 0 if theirs.ndim == 2 and self._model.card.task_info.numeric else None
            error = (ours - theirs).norm(dim=axis) / (theirs.norm(dim=axis) + 1e-300)
            errors.append(float(error.nan_to_num(torch.inf).max()))
        return max(errors)


def _underflows(tensor: Tensor) -> bool:
    """Whether float16 loses some output's weights, or some input's."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    squares, errors = tensor.double().square(), (tensor.half() - tensor).double().square()
    if tensor.ndim < 2:
        return bool((errors > _LOST**2 * squares).any())
    squares, errors = (x.reshape(*x.shape[:2], -1).sum(2) for x in (squares, errors))
    return any(bool((errors.sum(axis) > _LOST**2 * squares.sum(axis)).any()) for axis in (0, 1))


def _rounded(tree: Any) -> Any:
    def through_half(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.dtype == torch.float32):
            return x
        masking = x.isfinite() & (x.abs() > _MASKING)
        rounded = torch.where(masking, _LARGEST * x.sign(), x).half().float()
        return x if torch.equal(rounded, x) else rounded  # a view stays one

    return map_leaves(through_half, tree)
