"""ERFNet, a segmenter of factorised residual blocks (Romera et al., 2017)."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDE = 8
EPS = 1e-3


class Downsampler(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width - inputs, 3, stride=2, padding=1)
        self.bn = nn.BatchNorm2d(width, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(torch.cat([self.conv(x), F.max_pool2d(x, 2)], 1)))


class Upsampler(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, width, 3, stride=2, padding=1, output_padding=1)
        self.bn = nn.BatchNorm2d(width, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv(x)))


class NonBottleneck(nn.Module):
    """Two 3x3 convs, each split into a column and a row; the second pair is dilated."""

    def __init__(self, width: int, dropout: float = 0.0, dilation: int = 1) -> None:
        super().__init__()
        self.conv3x1_1 = nn.Conv2d(width, width, (3, 1), padding=(1, 0))
        self.conv1x3_1 = nn.Conv2d(width, width, (1, 3), padding=(0, 1))
        self.bn1 = nn.BatchNorm2d(width, EPS)
        self.conv3x1_2 = nn.Conv2d(width, width, (3, 1), 1, (dilation, 0), (dilation, 1))
        self.conv1x3_2 = nn.Conv2d(width, width, (1, 3), 1, (0, dilation), (1, dilation))
        self.bn2 = nn.BatchNorm2d(width, EPS)
        self.dropout = nn.Dropout2d(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = F.relu(self.bn1(self.conv1x3_1(F.relu(self.conv3x1_1(x)))))
        branch = self.bn2(self.conv1x3_2(F.relu(self.conv3x1_2(branch))))
        return F.relu(self.dropout(branch) + x)


class ERFNet(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        down = nn.Sequential(
            Downsampler(16, 64),
            *(NonBottleneck(64, 0.03) for _ in range(5)),
            Downsampler(64, 128),
            *(NonBottleneck(128, 0.3, dilation) for dilation in (2, 4, 8, 16) * 2),
        )
        up = nn.Sequential(
            Upsampler(128, 64),
            NonBottleneck(64),
            NonBottleneck(64),
            Upsampler(64, 16),
            NonBottleneck(16),
            NonBottleneck(16),
        )
        head = nn.ConvTranspose2d(16, num_classes, 2, stride=2)
        first = Downsampler(channels, 16)
        self.encoder = nn.Sequential(OrderedDict(initial_block=first, layers=down))
        self.decoder = nn.Sequential(OrderedDict(layers=up, output_conv=head))

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x))
