"""Small networks built by hand, as the reference for what is loaded and written."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

SIZE = (3, 8, 8)
CONVNET = {"architecture": "convnet:width=4,depth=2,norm=batch", "input_size": SIZE}


def randomised(module, seed=0):
    """Fresh statistics and zero biases would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.4, generator=generator)
    return module.eval()


def inputs(batch=5, size=SIZE):
    return torch.randn(batch, *size, generator=torch.Generator().manual_seed(batch))


def assert_same(model, reference, size=SIZE, batches=(1, 2, 5)):
    for batch in batches:
        with torch.no_grad():
            actual, expected = model(inputs(batch, size)), reference(inputs(batch, size))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def convnet(num_classes=10, depth=2, seed=0):
    """What `CONVNET` names, written out."""
    layers = []
    for block in range(depth):
        conv = nn.Conv2d(4 if block else 3, 4, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2)]
    head = nn.Linear(16, num_classes)
    parts = OrderedDict(features=nn.Sequential(*layers), flat=nn.Flatten(), classifier=head)
    return randomised(nn.Sequential(parts), seed)


class Net(nn.Module):
    """A module made of a forward function and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, x):
        return self.function(self, x)


def transformer():
    """A class token and `nn.MultiheadAttention`, which moves the batch behind the sequence."""

    def forward(net, x):
        tokens = net.patch(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([net.token.expand(x.shape[0], -1, -1), tokens], 1)
        normed = net.norm(tokens)
        tokens = tokens + net.attention(normed, normed, normed, need_weights=False)[0]
        return net.head(F.gelu(tokens[:, 0]))

    return Net(
        forward,
        patch=nn.Conv2d(3, 8, 4, 4),
        token=nn.Parameter(torch.zeros(1, 1, 8)),
        norm=nn.LayerNorm(8),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        head=nn.Linear(8, 5),
    )


def two_headed():
    """Several outputs, a shared layer, a constant, a split, and a block without gradients."""

    def forward(net, x):
        with torch.no_grad():
            x = x * net.gain
        x = net.again(F.relu(net.layers(net.stem(x))))
        left, right = F.max_pool2d(net.norm(x), 2).chunk(2, 1)
        scores = net.head(net.drop(left.reshape(x.shape[0], -1))).log_softmax(1)
        return {"map": net.up(right.clamp(max=float("inf"))), "logits": scores}

    shared = nn.Conv2d(4, 4, 1)
    net = Net(
        forward,
        stem=nn.Conv2d(3, 4, 3, padding=1),
        layers=shared,
        again=shared,
        norm=nn.GroupNorm(2, 4),
        drop=nn.Dropout(0.5),
        head=nn.Linear(32, 5),
        up=nn.ConvTranspose2d(2, 3, 2, 2),
    )
    net.register_buffer("gain", torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1), persistent=False)
    return net


def export(module, path, batch=None, decompose=False, size=SIZE):
    """Save a .pt2 as a user would: with a free batch, or with this fixed one."""
    shapes = None if batch else ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(module, (inputs(batch or 2, size),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path
