"""Small nets with each thing that a cut has to follow."""

import torch
import torch.nn.functional as F
from torch import nn

import secateur


def built(make, *shape, **options):
    """A module with random weights and statistics, and its capture."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = make().eval()
        for norm in (m for m in net.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 1.5)
    return net, secateur.capture(net, torch.zeros(2, *shape), **options)


def images(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))


def resize(x, size, mode="bilinear"):
    return F.interpolate(x, size, mode=mode)


def conv(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.branch = nn.Sequential(
            conv(inputs, outputs, stride), nn.ReLU(), conv(outputs, outputs)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, 2)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8), nn.ReLU())
        self.blocks = nn.Sequential(Residual(8, 8), Residual(8, 16), Residual(16, 16))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.head(F.avg_pool2d(x, x.shape[2:]).view(-1, 16))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.three = conv(3, 4), conv(4, 8, 2), conv(8, 8, 2)
        self.up, self.head = nn.ConvTranspose2d(16, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        one = self.one(x).relu()
        two = self.two(one).relu()
        joined = torch.cat([two, resize(self.three(two), two.shape[2:])], 1)
        return self.head(torch.cat([one, self.up(joined)], 1))


class Layer(nn.Module):
    """A pre-norm transformer layer, in parts that a test can call one by one."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.norms = fused, nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16)])
        self.attention = nn.ModuleDict({"qkv": nn.Linear(16, 48), "out": nn.Linear(16, 16)})
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def attend(self, x, bias=None):
        """The tokens after attention, and the keys."""
        batch, length, _ = x.shape
        qkv = self.attention.qkv(self.norms[0](x))
        q, k, v = qkv.reshape(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, bias)
        else:
            scores = q @ k.transpose(-2, -1) * 8**-0.5
            mixed = (scores if bias is None else scores + bias).softmax(-1) @ v
        return x + self.attention.out(mixed.transpose(1, 2).reshape(batch, length, 16)), k

    def feed(self, x):
        return x + self.mlp(self.norms[1](x))

    def forward(self, x):
        return self.feed(self.attend(x)[0])


class ViT(nn.Module):
    """For 24x24 images, in 36 patches. It answers with its `class` token, the `mean` or `all`."""

    def __init__(self, answer="class", fused=True):
        super().__init__()
        self.answer, self.patches = answer, nn.Conv2d(3, 16, 4, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.positions = nn.Parameter(torch.randn(1, 37, 16))
        self.layers = nn.Sequential(*(Layer(fused) for _ in range(3)))
        self.head = nn.Linear(16, 4)

    def embed(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        return torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1) + self.positions

    def read(self, x):
        return self.head({"class": x[:, 0], "mean": x[:, 1:].mean(1), "all": x}[self.answer])

    def forward(self, x):
        return self.read(self.layers(self.embed(x)))
