"""Deformable convolution (Dai et al., 2017; Zhu et al., 2019) in ATen operators.

torchvision's is a custom operator, which no delivered file could call without torchvision. Here
each tap is sampled by `grid_sample`, and a plain convolution then reads the samples, so the layer
is counted, pruned and exported like any other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class PlainDeformation(TorchFunctionMode):
    """Within it, `torchvision.ops.deform_conv2d` is computed by `deform_conv2d`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "_qualified_op_name", None) == "torchvision::deform_conv2d":
            return deform_conv2d(*args)
        return func(*args, **kwargs or {})


def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """The operator, with its arguments in its own order."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, modulated = options[6:]
    kernel = weight.shape[2:]

    def tiled(taps: Tensor) -> Tensor:
        """(batch, groups * taps, rows, columns) with each pixel spread into a tile of its taps."""
        tiles = taps.unflatten(1, (offset_groups, *kernel)).permute(0, 1, 4, 2, 5, 3)
        return tiles.flatten(4).flatten(2, 3)

    def coordinate(axis: int) -> Tensor:
        """Where each tap falls, from -1 to 1 across the input."""
        pixels = torch.arange(offset.shape[2 + axis], device=x.device) * stride[axis]
        taps = torch.arange(kernel[axis], device=x.device) * dilation[axis] - padding[axis]
        regular = (pixels[:, None] + taps).flatten().unsqueeze(1 - axis)
        return (2 * (tiled(offset[:, axis::2]) + regular) + 1) / x.shape[2 + axis] - 1

    grid = torch.stack([coordinate(1), coordinate(0)], -1)
    gains = tiled(mask) if modulated else None
    samples = []
    for group, part in enumerate(x.chunk(offset_groups, 1)):
        sampled = functional.grid_sample(part, grid[:, group], align_corners=False)
        samples.append(sampled if gains is None else sampled * gains[:, group, None])
    return functional.conv2d(torch.cat(samples, 1), weight, bias, kernel, groups=groups)
