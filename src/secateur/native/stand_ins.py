"""What takes the place of a dropped block's modules, which their parent still calls.

A residual block whose parameters are all zero computes just what its shortcut does. So each module
is replaced by the cheapest thing that does what it would do then: nothing, or give zeros.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from secateur.model.graph import leaves, map_leaves


class ModuleCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    reshapes: bool = False
    """Whether the module gave a tensor of another shape than it was given."""

    @property
    def first(self) -> Any:
        return next(iter([*self.args, *self.kwargs.values()]), None)


@torch.no_grad()
def stand_in(module: nn.Module, call: ModuleCall) -> nn.Module | None:
    """None where the module does more than that, as a gate does, and so has to stay."""
    args, kwargs, first = call.args, call.kwargs, call.first
    if not isinstance(first, Tensor):
        return None
    given = first.clone()  # the module may write into it
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in module.named_parameters()}
    with ExitStack() as hooks:  # a post-norm layer's norms go with its last branch
        for norm in (each for each in module.modules() if isinstance(each, nn.LayerNorm)):
            hooks.enter_context(norm.register_forward_hook(lambda _, given, __: given[0]))
        output = torch.func.functional_call(module, zeroed, args, dict(kwargs))
    result = next(leaves(output), None)
    if not isinstance(result, Tensor) or (result.any() and not torch.equal(result, given)):
        return None
    layer = nn.Identity() if result.any() else nn.Threshold(inf, 0.0)  # nothing is above infinity
    if len(args) == 1 and not kwargs and output is result:
        return layer
    return _with_signature(layer, "input" if args else next(iter(kwargs)), output)


def reshaping_zeros(given: Sequence[int], wanted: Sequence[int]) -> nn.Module:
    """Brings maps (N, C, H, W) of zeros to the shape that a projection shortcut gives."""
    strides = round(given[2] / wanted[2]), round(given[3] / wanted[3])
    channels = nn.ConstantPad3d((0, 0, 0, 0, 0, wanted[1] - given[1]), 0.0)
    return nn.Sequential(nn.MaxPool2d(1, strides), channels)


def _with_signature(layer: nn.Module, first: str, output: Any) -> nn.Module:
    """The layer, ignoring further arguments such as masks, and with None for further outputs.

    A class of ours could not be unpickled without Secateur, and torch's own graphs can.
    """
    graph = fx.Graph()
    source, _, _ = map(graph.placeholder, (first, "*args", "**kwargs"))
    results = iter([graph.call_module("layer", (source,))])
    graph.output(map_leaves(lambda _: next(results, None), output))
    return fx.GraphModule({"layer": layer}, graph, "Dropped")
