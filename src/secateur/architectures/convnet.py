"""The plain ConvNet that dataset condensation is judged on (Zhao, Mopuri and Bilen, 2021)."""

from math import gcd, prod
from typing import Literal

from pydantic import Field
from torch import Tensor, nn

from secateur.spec.base import Spec
from secateur.spec.errors import InvalidRequestError

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "leaky_relu": nn.LeakyReLU, "swish": nn.SiLU}
POOLS = {"max": nn.MaxPool2d, "average": nn.AvgPool2d}


class ConvNetOptions(Spec):
    depth: int = Field(default=3, ge=1, le=16)
    width: int = Field(default=128, ge=1, le=4096)
    activation: Literal["relu", "sigmoid", "leaky_relu", "swish"] = "relu"
    norm: Literal["none", "batch", "layer", "instance", "group"] = "instance"
    pooling: Literal["none", "max", "average"] = "average"


class ConvNet(nn.Module):
    """Blocks of a 3x3 conv, a norm, an activation and a 2x2 pool; then one linear layer."""

    def __init__(
        self, options: ConvNetOptions, input_size: tuple[int, ...], num_classes: int
    ) -> None:
        super().__init__()
        channels, *sides = input_size
        layers: list[nn.Module] = []
        for block in range(options.depth):
            layers.append(nn.Conv2d(channels, options.width, 3, padding=1))
            channels = options.width
            if options.norm != "none":
                layers.append(_norm(options.norm, channels, sides))
            layers.append(ACTIVATIONS[options.activation]())
            if options.pooling != "none":
                layers.append(POOLS[options.pooling](2))
                sides = [side // 2 for side in sides]
            if 0 in sides:
                raise InvalidRequestError(
                    f"architecture: a convnet of depth {options.depth} pools an input of "
                    f"{list(input_size)} to nothing; use a depth of at most {block}"
                )
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(channels * prod(sides), num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


def _norm(kind: str, channels: int, sides: list[int]) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    if kind == "layer":
        return nn.LayerNorm([channels, *sides])
    return nn.GroupNorm(channels if kind == "instance" else gcd(4, channels), channels)
