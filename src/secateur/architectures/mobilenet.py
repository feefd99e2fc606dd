"""MobileNet, the first version (Howard et al., 2017)."""

import torch.nn.functional as F
from torch import Tensor, nn

# The width and stride of each depthwise-separable block.
BLOCKS = (
    (64, 1),
    (128, 2),
    (128, 1),
    (256, 2),
    (256, 1),
    (512, 2),
    *[(512, 1)] * 5,
    (1024, 2),
    (1024, 1),
)


class MobileNetV1(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        inputs = 32
        self.model = nn.Sequential(nn.Sequential(*_unit(channels, inputs, 3, stride=2)))
        for width, stride in BLOCKS:
            depthwise = _unit(inputs, inputs, 3, stride, groups=inputs)
            self.model.append(nn.Sequential(*depthwise, *_unit(inputs, width, 1)))
            inputs = width
        self.fc = nn.Linear(inputs, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(F.adaptive_avg_pool2d(self.model(x), 1).flatten(1))


def _unit(inputs: int, width: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, width, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(width), nn.ReLU()]
