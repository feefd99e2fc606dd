"""Tiny nets, data that they can learn in a second, and a reporter that remembers."""

import io
from functools import cache, partial

import numpy as np
import torch
from torch import nn

from secateur.context import Context
from secateur.data.feed import Feed
from secateur.data.loading import load_dataset
from secateur.loading.models import capture
from secateur.spec.events import Reporter
from secateur.spec.training import Distill, Train
from secateur.train.steps import fit

CLASSES = 4


def pictures(count, seed, classes=CLASSES, side=8):
    """Noise around a colour that tells the class, which no flip or shift can hide."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(count) % classes)
    colours = np.random.default_rng(3).uniform(60, 200, (classes, 3))
    images = colours[labels][:, None, None] + random.normal(0, 40, (count, side, side, 3))
    return images.clip(0, 255).astype(np.uint8), labels


@cache
def colours(classes=CLASSES, labelled=True):
    arrays = {}
    for seed, (split, count) in enumerate({"train": 128, "val": 32, "test": 50}.items()):
        arrays[f"x_{split}"], labels = pictures(count, seed, classes)
        arrays |= {f"y_{split}": labels} if labelled else {}
    return load_dataset(arrays)


@cache
def regions():
    """Masks of two-by-two blocks in three colours, some unlabelled. Class 3 never occurs."""
    arrays = {}
    for seed, (split, count) in enumerate({"train": 32, "val": 6, "test": 7}.items()):
        random = np.random.default_rng(seed)
        masks = random.integers(3, size=(count, 2, 2)).repeat(8, 1).repeat(8, 2)
        images = 60 + 120 * np.eye(3)[masks] + random.normal(0, 20, (count, 16, 16, 3))
        masks[random.random(masks.shape) < 0.1] = 255
        masks[0] = 255
        arrays[f"x_{split}"] = images.clip(0, 255).astype(np.uint8)
        arrays[f"y_{split}"] = masks.astype(np.uint8)
    return load_dataset(arrays, ignore_label=255, classes=["a", "b", "c", "never"])


def classifier(outputs=CLASSES, *, norm=True, dropout=0.0, side=8, seed=0, **options):
    def block(inputs, width):
        return nn.Sequential(
            nn.Conv2d(inputs, width, 3, padding=1),
            nn.BatchNorm2d(width) if norm else nn.Identity(),
            nn.ReLU(),
        )

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = nn.Sequential()
        net.stem, net.body = block(3, 8), block(8, 16)
        net.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout))
        net.head = nn.Linear(16, outputs)
    return capture(net, torch.zeros(2, 3, side, side), **options)


def segmenter(stride=1):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return capture(nn.Sequential(*layers), torch.zeros(2, 3, 16, 16))


@cache
def expert():
    """A classifier that has learnt `colours`. Shared between tests: do not change it."""
    return run(classifier(), epochs=8, lr=0.02, precision="float32")[0]


def ration(model, most):
    """Make the model run out of memory when it trains on more than `most` images at once."""
    model.head.register_forward_pre_hook(partial(_allocate, most))
    return model


def _allocate(most, module, inputs):
    if module.training and len(inputs[0]) > most:
        torch.empty(2**60, dtype=torch.uint8)


class Interrupted(BaseException):
    pass


class Diary(Reporter):
    """Keeps what it is told. It can cut the power after a snapshot, or start from one."""

    def __init__(self, stop_at=None, saved=None):
        self.points, self.checkpoints, self.warnings, self.fractions = {}, {}, [], []
        self.stop_at, self.saved = stop_at, saved

    def warn(self, message):
        self.warnings.append(message)

    def progress(self, phase, fraction):
        self.fractions.append(fraction)

    def point(self, iteration, **values):
        assert iteration not in self.points
        self.points[iteration] = values

    def checkpoint(self, iteration, model):
        assert iteration not in self.checkpoints
        self.checkpoints[iteration] = model

    def snapshot(self, iteration, state):
        if iteration == self.stop_at:
            torch.save(state(), file := io.BytesIO())
            self.saved = file.getvalue()
            raise Interrupted

    def resumed(self):
        return self.saved and torch.load(io.BytesIO(self.saved), weights_only=True)

    def series(self, name):
        return [values[name] for values in self.points.values() if name in values]


def context_for(model, dataset=None, **fields):
    feed = Feed(dataset or colours(), model.card, fields.get("seed", 0))
    return Context(**{"source": model, "feed": feed, "reporter": Diary(), **fields})


def run(model, context=None, kind=Train, **options):
    return fit(model, kind(**options), context or context_for(model))


def distil(model, context, **options):
    return run(model, context, Distill, **options)


def same_weights(one, other, tolerance=0.0):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.allclose(a, b, rtol=0, atol=tolerance) for a, b in pairs)
