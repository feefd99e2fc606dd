"""A model's quantised form: a second graph, in which rounding is simulated, and its weights."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from secateur.model.graph import Graph, Node
from secateur.spec.runtimes import Precision

ROUND = "fake_quantize_per_tensor_affine.default"
"""The operator that rounds an activation to uint8 and back."""
ROUND_ROWS = "fake_quantize_per_channel_affine.default"
"""The one that rounds weights while they are trained."""


@dataclass(frozen=True)
class RoundedWeight:
    """Whole numbers, with a scale for each block of each output's weights."""

    codes: Tensor
    """int8, in the weight's shape."""
    scales: Tensor
    """(outputs, blocks)"""
    limit: int
    """No code is further from 0: 8 for four bits, 64 for seven, 127 for eight."""

    def values(self) -> Tensor:
        blocks = self.codes.reshape(*self.scales.shape, -1)
        return (blocks * self.scales.float()[..., None]).reshape(self.codes.shape)


@dataclass
class Quantization:
    precision: Precision
    checksum: int
    """Of the float tensors that it was made from, and holds for."""
    graph: Graph
    """With batch norms folded and `ROUND` nodes."""
    weights: Mapping[str, RoundedWeight] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Its other tensors, where they are not the float model's. Some may be float16."""
    saturates: bool = False
    """Whether its int8 products overflow on an x86 processor without VNNI."""
    half_arithmetic: bool = False
    """Whether its fp16 file also computes in fp16."""
    file: bytes | None = field(default=None, repr=False)
    """Its ONNX file, once that has been exported."""

    def all_tensors(self, floats: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every tensor of `graph`, at the values that the file holds."""
        known = {**floats, **{name: tensor.float() for name, tensor in self.tensors.items()}}
        known |= {name: weight.values() for name, weight in self.weights.items()}
        return {name: known[name] for name in self.graph.roles}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing changes it but to fill in its file


def checksum(tensors: Iterable[Tensor]) -> int:
    """A number that changes when any of the tensors does."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(
            tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data, value
        )
    return value


def without_rounding(graph: Graph) -> Graph:
    nodes = (
        Node(n.name, "clone.default", {"self": n.operand, "memory_format": None}, n.scope)
        if n.op == ROUND
        else n
        for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _shapes_of_rounding(values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(values), torch.empty_like(values, dtype=torch.bool)


# Shapes are inferred on meta tensors, for which torch has no kernels of these two.
_META = torch.library.Library("aten", "IMPL")
for _op in (ROUND, ROUND_ROWS):
    _kernel = _op.replace(".default", "_cachemask")
    if not getattr(torch.ops.aten, _kernel).default.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.Meta
    ):
        _META.impl(_kernel, _shapes_of_rounding, "Meta")
