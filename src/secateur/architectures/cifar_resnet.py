"""The CIFAR ResNets of He et al., "Deep Residual Learning for Image Recognition", section 4.2."""

import torch.nn.functional as F
from torch import Tensor, nn


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.padding = (width - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, width, 3, 2 if self.padding else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:  # the paper's shortcut A: every second pixel, and zeros for new channels
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(branch + x)


class CifarResNet(nn.Module):
    """Three stages of n blocks, for a depth of 6n + 2."""

    def __init__(self, depth: int, channels: int, num_classes: int) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Sequential:
            rest = (BasicBlock(width, width) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(BasicBlock(inputs, width), *rest)

        self.conv1 = nn.Conv2d(channels, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, num_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
