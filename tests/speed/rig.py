"""Small nets, and imaginary hardware to run them on."""

from functools import cache
from math import ceil, prod

import numpy as np
import torch
from torch import nn

import secateur
from secateur.cost.bench import summarise
from tests.train.lab import colours


class Chip:
    """Works on `lanes` channels at a time, and pads to that. It knows nothing of our cost model."""

    def __init__(self):
        self.lanes, self.noise, self.int8_speedup, self.readings = 8, 0.0, 2.0, 0
        self._random = np.random.default_rng(0)

    def cost(self, model, metric="latency"):
        total = [20_000]

        def count(layer, inputs, output):
            outputs, columns, *kernel = layer.weight.shape
            work = self._padded(outputs) * self._padded(columns) * prod(kernel)
            # Moving weights takes energy, and little time.
            moves = 100 * layer.weight.numel() if metric == "energy" else 0
            total.append(work * output.numel() / outputs + 30 * output.numel() + moves)

        layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        hooks = [layer.register_forward_hook(count) for layer in layers]
        with torch.no_grad():
            model(model.example(1))
        for hook in hooks:
            hook.remove()
        return sum(total) / 1e6 / (self.int8_speedup if model.int8 else 1)

    def share(self, model, of, metric="latency"):
        return self.cost(model, metric) / self.cost(of, metric)

    def compare(self, before, after, metric, care=None):
        self.readings += 1
        costs = np.array([self.cost(model, metric) for model in (before, after)])
        return summarise(costs * self._random.lognormal(0, self.noise, (15, 2)), metric)

    def _padded(self, width):
        return self.lanes * ceil(width / self.lanes)


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.stem, self.body = _block(3, width), _block(width, width)
        self.tail = nn.Sequential(nn.MaxPool2d(2), _block(width, width), _block(width, width))
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.tail(x + self.body(x)).mean((2, 3)))


def _block(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def captured(build, *shape):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return secateur.capture(build().eval(), torch.zeros(2, *shape))


@cache
def wide():
    """Untrained. Like `trained`, it is shared between tests: do not change it."""
    return captured(Net, 3, 8, 8)


@cache
def trained():
    step = {"type": "train", "epochs": 4, "lr": 0.01, "precision": "float32", "batch_size": 16}
    model = secateur.run([step], model=captured(lambda: Net(32), 3, 8, 8), dataset=colours()).model
    model.card = model.card.model_copy(update={"weights": "given"})
    return model


def run(kind, model, dataset=None, *, job=None, **options):
    return secateur.run([{"type": kind, **options}], model=model, dataset=dataset, **(job or {}))
