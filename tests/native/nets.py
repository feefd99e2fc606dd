"""Small modules, written as users write them. A process without Secateur can import them."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.h, self.d, self.inner = heads, width // heads, width
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).view(x.shape[0], -1, 3, self.h, self.d).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(2, 3) * self.d**-0.5).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(x.shape[0], -1, self.inner)), weights


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, 4)
        self.mlp = nn.Sequential(nn.Linear(width, 40), nn.GELU(), nn.Linear(40, width))

    def forward(self, x):
        x = x + self.attention(self.norm(x), mask=None)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.feature_dim = self.top_k = width  # equal by chance
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(torch.randn(1, 16, width))
        self.layers = nn.ModuleList(Layer(width) for _ in range(2))
        self.head = nn.Linear(width, 5)

    def features(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        for layer in self.layers:
            x = layer(x)
        return x.mean(1)

    def forward(self, images, temperature=1.0):
        return self.head(self.features(images)) / temperature


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return (x + self.norm(self.conv(x))).relu()


class Branches(nn.Module):
    """Splits by a list that it keeps, or else into halves."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes
        self.expand = nn.Conv2d(16, 24, 1)
        self.left, self.right = (nn.Conv2d(n, 8, 3, padding=1) for n in sizes or (12, 12))
        with torch.no_grad():
            self.left.weight[:, :5] = 0  # so that the halves shrink unequally

    def forward(self, x):
        x = self.expand(x)
        left, right = x.split(self.sizes, 1) if self.sizes else x.chunk(2, 1)
        return torch.cat([self.left(left), self.right(right)], 1)


class ConvNet(nn.Module):
    def __init__(self, sizes=(10, 14), auxiliary=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.blocks = nn.Sequential(Residual(16), Residual(16), Branches(sizes))
        self.pool, self.flat, self.head = nn.AdaptiveAvgPool2d(2), 64, nn.Linear(64, 5)
        self.auxiliary = nn.Conv2d(16, 5, 1) if auxiliary else None
        for block in self.blocks[:2]:
            block.norm.running_mean.normal_()
            block.norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        maps = self.blocks(self.stem(images))
        logits = self.head(self.pool(maps).reshape(-1, self.flat))
        return (logits, self.auxiliary(maps)) if self.training and self.auxiliary else logits
