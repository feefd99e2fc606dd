"""For each task, a small trained net, its data, and its score by code that is not Secateur's."""

import re
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional

import secateur
from secateur.context import Context
from secateur.data.objective import Objective
from secateur.evaluation.paired import PairedEvaluator
from secateur.pipeline.binding import bind
from secateur.report.usage import usages
from secateur.spec.jobs import Job

SIZES = {"train": 384, "val": 160, "test": 160}


@dataclass(frozen=True)
class Problem:
    net: nn.Module
    arrays: dict
    score: Callable
    """From the delivered file's outputs, the dense net's, and the labels."""

    def model(self, **options):
        return secateur.capture(self.net, self.arrays["x_test"][:2], **options)

    def data(self, labelled=True):
        return secateur.load_dataset(
            {k: v for k, v in self.arrays.items() if labelled or k[0] == "x"}
        )


def mlp(outputs, *tail):
    return nn.Sequential(
        nn.Linear(8, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, outputs), *tail
    )


def one_less_error(got, dense, _):
    return 1 - np.sqrt(np.mean((got - dense) ** 2)) / dense.std()


def kept_neighbours(got, dense, _):
    search = NearestNeighbors(n_neighbors=10, metric="cosine")
    now, was = (search.fit(x.astype(float)).kneighbors()[1] for x in (got, dense))
    return np.mean([len({*ours} & {*theirs}) / 10 for ours, theirs in zip(now, was, strict=True)])


@cache
def problem(task):
    torch.manual_seed(0)
    count, bce = sum(SIZES.values()), functional.binary_cross_entropy_with_logits
    x = torch.randn(count, 8)
    if task == "binary":
        net, y, loss = mlp(1), (x[:, :3].sum(1) > 0.5).long(), lambda o, y: bce(o[:, 0], y.float())
        score = lambda got, _, y: metrics.accuracy_score(y, got[:, 0] > 0)  # noqa: E731
    elif task == "multilabel":
        net, y, loss = mlp(4), (x[:, :4] + x[:, 4:] > 0.6).float(), bce
        score = lambda got, _, y: metrics.average_precision_score(y, got)  # noqa: E731
    elif task == "regression":
        y = torch.stack([x[:, 0] - x[:, 1], x[:, 2].abs()], 1) + 0.1 * torch.randn(count, 2)
        net, loss = mlp(2), functional.mse_loss
        score = lambda got, _, y: metrics.r2_score(y, got)  # noqa: E731
    elif task == "image":
        y = functional.interpolate(torch.rand(count, 1, 3, 3), 8, mode="bilinear")
        x, loss = (y + 0.1 * torch.randn_like(y)).clamp(0, 1), functional.mse_loss
        net = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1, 3, padding=1)
        )
        score = lambda got, _, y: -10 * np.log10(metrics.mean_squared_error(y.ravel(), got.ravel()))  # noqa: E731
    elif task == "embedding":
        net, y, loss = mlp(6), x[:, :3].argmax(1), functional.cross_entropy
        score = kept_neighbours
    else:
        net, y, loss = mlp(6, nn.Unflatten(1, (3, 2))), x[:, :6].view(-1, 3, 2), functional.mse_loss
        score = one_less_error
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        loss(net(x[: SIZES["train"]]), y[: SIZES["train"]]).backward()
        optimizer.step()
    arrays = {}
    for split, xs, ys in zip(
        SIZES, x.split([*SIZES.values()]), y.split([*SIZES.values()]), strict=True
    ):
        arrays |= {f"x_{split}": xs} | ({} if task == "outputs" else {f"y_{split}": ys})
    return Problem(net.eval().requires_grad_(False), arrays, score)


class Ending(nn.Module):
    """A net with a function after it."""

    def __init__(self, body, ending):
        super().__init__()
        self.body, self.ending = body, ending

    def forward(self, x):
        return self.ending(self.body(x))


def run_report_code(result, folder, sample):
    """What the code that a report shows leaves behind, given an array or an image's path."""
    report, file = result._report, result.after.file
    result.model.save(folder / file)
    (usage,) = usages({file: 1}, report.previews.card, report.job.target, report.previews.wiring)
    code = re.sub(r'np\.zeros\(\([\d, ]+\)\)|"image\.jpg"', "sample", usage.code)
    scope = {"sample": sample.numpy() if torch.is_tensor(sample) else sample}
    with chdir(folder):
        exec(code, scope)
    return scope


def drop_in_a_search(model, other, data):
    """What a `max_drop` would hold `other` to."""
    source, feed = bind(model, data, Job.parse({"steps": [{"type": "evaluate"}]}), Objective())
    evaluator = PairedEvaluator(source, feed.report, 0.95, Context(source=source, feed=feed))
    return evaluator.compare(other).drop
