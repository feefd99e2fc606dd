"""Describing a model's inputs from an example of them."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from secateur.model.graph import Graph, Stored, Value
from secateur.model.inputs import Inputs
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import BATCH, INPUT, MAX_INPUTS, Input, ModelOptions

_KEPT_TYPES = (torch.int64, torch.int32, torch.bool)
_VIEWS = ("reshape", "to", "_to_copy", "clone", "contiguous", "transpose", "t", "permute")


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a module. Those that are not tensors are fixed at capture."""

    arguments: Mapping[str, Any]
    """By name, in the order of the forward's parameters, on the CPU and with floats in 32 bits."""
    keywords: bool

    @classmethod
    def of(cls, module: nn.Module, example: Any) -> Self:
        """From a tensor, a tuple of arguments, or a dict of keyword arguments."""
        parameters = inspect.signature(module.forward).parameters
        names = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if isinstance(example, Mapping):
            given = {name: example[name] for name in [*parameters, *example] if name in example}
        else:
            values = example if isinstance(example, tuple | list) else (example,)
            names += [f"{INPUT}_{place}" for place in range(len(names), len(values))]
            given = dict(zip(names, values, strict=False))
        plain = {name: _plain(value) for name, value in given.items()}
        parsed = cls(plain, isinstance(example, Mapping))
        parsed._check()
        return parsed

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Under the names that the model will know them by."""
        tensors = {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}
        return tensors if len(tensors) != 1 else {INPUT: next(iter(tensors.values()))}

    def call_with(self, values: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's args and kwargs, with `values` in place of its tensors."""
        remaining = iter(values)
        filled = {
            name: next(remaining) if isinstance(value, Tensor) else value
            for name, value in self.arguments.items()
        }
        return ((), filled) if self.keywords else (tuple(filled.values()), {})

    def _check(self) -> None:
        inputs: Inputs = tuple(self.tensors.values())
        plain = all(
            isinstance(x, Tensor | bool | int | float | str | None) for x in self.arguments.values()
        )
        batches = {x.shape[:1] for x in inputs}
        if (
            not plain
            or len(inputs) > MAX_INPUTS
            or len(batches) != 1
            or all(x.ndim < 2 for x in inputs)
        ):
            raise InvalidRequestError(
                "example: give a tensor whose first axis is the batch, such as torch.randn(2, 3, "
                "224, 224); or a flat tuple or dict of such tensors, all with the same batch"
            )
        for tensor in inputs:
            if not tensor.numel():
                raise InvalidRequestError("example: it is empty; give at least one input")
            ModelOptions.parse({"input_size": tensor.shape[1:] or [1]})


def sequence_axes(tensors: Mapping[str, Tensor]) -> dict[str, dict[int, str]]:
    """For each input, the axes to try to free: the length of token ids, masks and their like."""
    sequences = [
        x
        for name, x in tensors.items()
        if x.ndim == 2 and (not x.is_floating_point() or _mask(name, x))
    ]
    lengths = dict.fromkeys(x.shape[1] for x in sequences if x.shape[1] > 1)
    names = {length: f"sequence{f'_{n}' if n > 1 else ''}" for n, length in enumerate(lengths, 1)}
    return {
        name: {1: names[x.shape[1]]} if x.ndim in (2, 3) and x.shape[1] in names else {}
        for name, x in tensors.items()
    }


def describe_inputs(
    examples: Mapping[str, Tensor], free: Mapping[str, Mapping[int, str]], *, keywords: bool
) -> dict[str, Any]:
    """The card's `input_size`, `inputs` and `dims`, given each input's free axes by name."""
    inputs = tuple(
        Input(
            name=name,
            dtype=str(x.dtype).removeprefix("torch."),
            shape=(BATCH, *(free[name].get(axis, x.shape[axis]) for axis in range(1, x.ndim))),
            values=None if x.is_floating_point() else (int(x.min()), int(x.max())),
            mask=_mask(name, x) if len(examples) > 1 else None,
            keyword=keywords and len(examples) > 1,
        )
        for name, x in examples.items()
    )
    dims = {dim: examples[name].shape[axis] for name in free for axis, dim in free[name].items()}
    implicit = [each.dtype for each in inputs] == ["float32"] and not dims
    size = main_size(examples.values())
    return {"input_size": size, "inputs": () if implicit else inputs, "dims": dims}


def main_size(examples: Iterable[Tensor]) -> tuple[int, ...]:
    """The shape of one sample of the image, or else of the first input that has a shape."""
    return tuple(max(examples, key=lambda x: (x.ndim == 4, x.ndim > 1)).shape[1:])


def with_vocabularies(
    inputs: tuple[Input, ...], graph: Graph, tensors: Mapping[str, Tensor]
) -> tuple[Input, ...]:
    """The inputs, each with the size of the embedding table that it indexes."""
    rows: dict[str, int] = {}
    for node in reversed(graph.nodes):
        if node.kind == "embedding" and isinstance(node["weight"], Stored):
            rows[node["indices"].name] = len(tensors[node["weight"].name])
        elif node.kind in _VIEWS and node.name in rows and isinstance(node.operand, Value):
            rows[node.operand.name] = rows[node.name]
    return tuple(each.model_copy(update={"vocabulary": rows.get(each.name)}) for each in inputs)


def _mask(name: str, example: Tensor) -> str | None:
    """By convention: Hugging Face's masks mark tokens, and torch's `key_padding_mask` padding."""
    named = "mask" in name.lower() or example.dtype == torch.bool
    if not (named and example.ndim == 2 and ((example == 0) | (example == 1)).all()):
        return None
    if "pad" in name.lower():
        return "real" if example[:, 0].all() else "padding"
    # Under any other name, a mask that marks no sample's first position marks the padding.
    return "real" if example[:, 0].any() or "attention" in name.lower() else "padding"


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point():
        return value.detach().cpu().float()
    if value.dtype not in _KEPT_TYPES:
        raise InvalidRequestError(
            f"example: a model's inputs are floating-point, int64, int32 or bool, not "
            f"{value.dtype}; give images as floating-point tensors"
        )
    return value.cpu()
