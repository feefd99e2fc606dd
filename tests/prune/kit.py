"""Building one net twice: wide with dead channels, and narrow by hand without them.

Channels are described by flags, True where alive. Both nets draw the same random numbers.
"""

import torch
from torch import nn


def flags(width, *dead):
    alive = torch.ones(width, dtype=torch.bool)
    alive[list(dead)] = False
    return alive


RGB = flags(3)


class Net(nn.Module):
    """A module from a function of (self, x) and its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x):
        return self.function(self, x)


class Kit:
    def __init__(self, narrow, seed=0):
        self.narrow = narrow
        self.generator = torch.Generator().manual_seed(seed)

    def n(self, alive):
        return int(alive.sum()) if self.narrow else len(alive)

    def tensor(self, *axes, scale=1.0, positive=False):
        """Each axis is a length or flags. Dead entries are zero, or else left out."""
        shape = [axis if isinstance(axis, int) else len(axis) for axis in axes]
        tensor = torch.randn(shape, generator=self.generator) * scale
        tensor = tensor.abs() + 0.5 if positive else tensor
        for dim, axis in enumerate(axes):
            if isinstance(axis, int):
                continue
            if self.narrow:
                tensor = tensor.index_select(dim, axis.nonzero()[:, 0])
            elif not positive:
                tensor = tensor.index_fill(dim, (~axis).nonzero()[:, 0], 0)
        return tensor

    def parameter(self, *axes):
        return nn.Parameter(self.tensor(*axes))

    def fill(self, layer, **tensors):
        for name, tensor in tensors.items():
            assert getattr(layer, name).shape == tensor.shape
            getattr(layer, name).data = tensor
        return layer

    def conv(self, inputs, outputs, size=3, groups=1, rank=2, transposed=False, **options):
        kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        options.setdefault("padding", size // 2)
        layer = kind(self.n(inputs), self.n(outputs), size, groups=groups, **options)
        sides = (inputs, outputs) if transposed else (outputs, inputs)
        scale = (len(inputs) / groups * size**rank) ** -0.5
        blocks = zip(*(side.chunk(groups) for side in sides), strict=True)
        weight = torch.cat([self.tensor(*block, *[size] * rank, scale=scale) for block in blocks])
        self.fill(layer, weight=weight)
        return layer if layer.bias is None else self.fill(layer, bias=self.tensor(outputs) / 2)

    def depthwise(self, inputs, multiplier=1):
        outputs = inputs.repeat_interleave(multiplier)
        layer = nn.Conv2d(self.n(inputs), self.n(outputs), 3, padding=1, groups=self.n(inputs))
        weight = self.tensor(outputs, 1, 3, 3, scale=1 / 3)
        return self.fill(layer, weight=weight, bias=self.tensor(outputs) / 2)

    def linear(self, inputs, outputs):
        weight = self.tensor(outputs, inputs, scale=len(inputs) ** -0.5)
        layer = nn.Linear(self.n(inputs), self.n(outputs))
        return self.fill(layer, weight=weight, bias=self.tensor(outputs) / 2)

    def affine(self, layer, alive):
        return self.fill(layer, weight=self.tensor(alive), bias=self.tensor(alive) / 2)

    def norm(self, alive, kind=nn.BatchNorm2d):
        layer = self.affine(kind(self.n(alive)), alive)
        variance = self.tensor(alive, positive=True)
        return self.fill(layer, running_mean=self.tensor(alive) / 2, running_var=variance)

    def layer_norm(self, alive):
        return self.affine(nn.LayerNorm(self.n(alive)), alive)

    def block(self, inputs, outputs, **options):
        conv = self.conv(inputs, outputs, bias=False, **options)
        return nn.Sequential(conv, self.norm(outputs), nn.LeakyReLU(0.2, inplace=True))

    def head(self, inputs):
        pool = nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(pool, nn.Flatten(), nn.Dropout(), self.linear(inputs, flags(5)))
