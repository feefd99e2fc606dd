"""Small-image forms of classic networks, as in DC (Zhao, Mopuri and Bilen, 2021).

Each takes images of any size that outlasts its pooling, and flattens whatever is left.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateur.spec.errors import InvalidRequestError

Size = tuple[int, ...]
Norm = Callable[[int], nn.Module]


def mlp(size: Size, classes: int, *, batch_norm: bool = False) -> nn.Module:
    return _assemble([], size, classes, hidden=(128, 128), batch_norm=batch_norm)


def lenet(size: Size, classes: int, *, batch_norm: bool = False) -> nn.Module:
    norm = nn.BatchNorm2d if batch_norm else None
    padding = 2 if min(size[1:]) < 32 else 0  # LeCun's digits were padded to 32 pixels
    features = [
        *_conv(size[0], 6, 5, norm, padding),
        nn.MaxPool2d(2),
        *_conv(6, 16, 5, norm, 0),
        nn.MaxPool2d(2),
    ]
    return _assemble(features, size, classes, hidden=(120, 84), batch_norm=batch_norm)


def alexnet(size: Size, classes: int, *, batch_norm: bool = False) -> nn.Module:
    stages = [[(128, 5)], [(192, 5)], [(256, 3), (192, 3), (192, 3)]]
    norm = nn.BatchNorm2d if batch_norm else None
    return _assemble(_stack(size[0], stages, norm), size, classes)


def vgg11(size: Size, classes: int, *, batch_norm: bool = False) -> nn.Module:
    stages = [[(64, 3)], [(128, 3)], [(256, 3)] * 2, [(512, 3)] * 2, [(512, 3)] * 2]
    norm = nn.BatchNorm2d if batch_norm else _instance_norm
    return _assemble(_stack(size[0], stages, norm), size, classes)


def resnet18(
    size: Size, classes: int, *, batch_norm: bool = False, pooled: bool = False
) -> nn.Module:
    """ResNet-18. With `pooled`, average pools replace the strides, and the global pool goes.

    Strides give neighbouring pixels unequal gradients, which draws a grid on condensed images.
    """
    norm = nn.BatchNorm2d if batch_norm else _instance_norm
    features = [nn.Conv2d(size[0], 64, 3, padding=1, bias=False), norm(64), nn.ReLU()]
    for inputs, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        features += [
            ResidualBlock(inputs, width, norm, pooled),
            ResidualBlock(width, width, norm, pooled),
        ]
    return _assemble(features if pooled else [*features, nn.AdaptiveAvgPool2d(1)], size, classes)


class ResidualBlock(nn.Module):
    """ResNet's basic block. One that widens also halves the sides."""

    def __init__(self, inputs: int, width: int, norm: Norm, pooled: bool) -> None:
        super().__init__()
        halves = inputs != width
        stride = 2 if halves and not pooled else 1
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.norm1 = norm(width)
        self.pool = nn.AvgPool2d(2) if halves and pooled else nn.Identity()
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.norm2 = norm(width)
        self.shortcut = nn.Sequential()
        if halves:
            self.shortcut.extend([nn.Conv2d(inputs, width, 1, stride, bias=False), self.pool])
            self.shortcut.append(norm(width))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.pool(F.relu(self.norm1(self.conv1(x))))
        return F.relu(self.norm2(self.conv2(branch)) + self.shortcut(x))


def _instance_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels, channels)


def _conv(inputs: int, width: int, kernel: int, norm: Norm | None, padding: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, width, kernel, padding=padding)
    return [conv, norm(width), nn.ReLU()] if norm else [conv, nn.ReLU()]


def _stack(inputs: int, stages: list[list[tuple[int, int]]], norm: Norm | None) -> list[nn.Module]:
    """Stages of (width, kernel) convolutions, each ending in a pool."""
    layers: list[nn.Module] = []
    for stage in stages:
        for width, kernel in stage:
            layers += _conv(inputs, width, kernel, norm, kernel // 2)
            inputs = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))  # so that 28 pixels last as long as 32
    return layers


def _assemble(
    layers: list[nn.Module],
    size: Size,
    classes: int,
    *,
    hidden: tuple[int, ...] = (),
    batch_norm: bool = False,
) -> nn.Module:
    features = nn.Sequential(*layers)
    inputs = _width(features, size)
    head = nn.Sequential(nn.Flatten())
    for width in hidden:
        head.append(nn.Linear(inputs, width))
        head.extend([nn.BatchNorm1d(width), nn.ReLU()] if batch_norm else [nn.ReLU()])
        inputs = width
    head.append(nn.Linear(inputs, classes))
    return nn.Sequential(OrderedDict(features=features, classifier=head))


@torch.no_grad()
def _width(features: nn.Module, size: Size) -> int:
    """The length of the flattened feature vector."""
    try:
        # One image, because torch then refuses an instance norm over a single pixel too.
        return prod(features.eval()(torch.zeros(1, *size)).shape)
    except (RuntimeError, ValueError):
        raise InvalidRequestError(
            f"architecture: the network is too deep for inputs of {list(size)}, and pools them "
            "to nothing; use larger images or a shallower network"
        ) from None


NETWORKS: dict[str, Callable[[Size, int], nn.Module]] = {
    "mlp": mlp,
    "mlp_bn": partial(mlp, batch_norm=True),
    "lenet": lenet,
    "lenet_bn": partial(lenet, batch_norm=True),
    "small_alexnet": alexnet,
    "small_alexnet_bn": partial(alexnet, batch_norm=True),
    "small_vgg11": vgg11,
    "small_vgg11_bn": partial(vgg11, batch_norm=True),
    "small_resnet18": resnet18,
    "small_resnet18_bn": partial(resnet18, batch_norm=True),
    "small_resnet18_bn_ap": partial(resnet18, batch_norm=True, pooled=True),
}
