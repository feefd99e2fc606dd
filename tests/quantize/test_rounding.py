"""The numerical parts, each against a plain form of the same thing."""

import pytest
import torch

from secateur.quantize.gptq import FOUR_BITS, SEVEN_BITS, _damped_covariance, round_weight
from secateur.quantize.sensitivity import Histogram
from secateur.quantize.statistics import Moments, in_blocks


def correlated(columns, rows=2000):
    torch.manual_seed(0)
    x = torch.randn(rows, 8) @ torch.randn(8, columns) + 0.3 * torch.randn(rows, columns) + 1
    blocks = in_blocks(x).transpose(0, 1)
    return x, Moments(x.mean(0)[None], (blocks.mT @ blocks / rows)[None], rows)


def test_the_codes_are_those_of_the_papers_update():
    _, moments = correlated(40)
    weight = torch.randn(6, 40)
    ours = round_weight(weight, SEVEN_BITS, moments).weight
    hessian, steps = _damped_covariance(moments)[0].double(), ours.scales[:, 0].double()
    inverse, left, codes = hessian.inverse(), weight.double(), torch.zeros(6, 40)
    for at in hessian.diagonal().argsort(descending=True):
        codes[:, at] = (left[:, at] / steps).round().clamp(-64, 64)
        left -= torch.outer(left[:, at] - codes[:, at] * steps, inverse[at] / inverse[at, at])
        inverse -= torch.outer(inverse[at], inverse[at]) / inverse[at, at]
    assert torch.equal(ours.codes.float(), codes)


@pytest.mark.parametrize("columns", [128, 771])
def test_it_beats_rounding_to_nearest_keeps_zeros_and_leaves_no_bias(columns):
    x, moments = correlated(columns)
    weight = torch.randn(16, columns) * (torch.rand(16, columns) > 0.2)
    ours, plain = (round_weight(weight, FOUR_BITS, m) for m in (moments, None))
    errors = x @ (ours.weight.values() - weight).T + ours.shift
    assert errors.std() < 0.5 * (x @ (plain.weight.values() - weight).T).std()
    assert errors.mean(0).abs().max() < 1e-3
    assert not ours.weight.codes[weight == 0].any()
    assert ours.weight.codes.min() == -8 and ours.weight.codes.max() == 7


@pytest.mark.parametrize(("gradient", "kept"), [(0.0, False), (1e3, True)])
def test_an_outlier_is_clipped_only_if_the_task_does_not_mind(gradient, kept):
    values, gradients = torch.linspace(0, 1, 4_000_000), torch.ones(4_000_000)
    values[0], gradients[0] = 10, gradient
    histogram = Histogram()
    histogram.cover(values)
    histogram.add(values, gradients)
    grid, _ = histogram.best_grid()
    assert grid.zero_point == 0 and (255 * grid.scale > 9.9) == kept
