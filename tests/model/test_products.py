"""Products by oneDNN and by torch's own choice, against the same in float64."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

from secateur.model import products
from secateur.model.products import gram, linear, product, quick_linears

ROWS = 4200  # more than one chunk, with a rest


@pytest.fixture(autouse=True, params=[False, True], ids=["torch", "onednn"])
def by_onednn(request, monkeypatch):
    monkeypatch.setattr(products, "_mkl_holds_back", lambda: request.param)
    torch.manual_seed(0)
    return request.param


def assert_near(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-6 * exact.abs().max().item())


@pytest.mark.parametrize("leading", [(ROWS,), (7, 600), (2, 3), (0, 5)])
def test_a_linear_and_its_gradients(leading):
    given = torch.randn(*leading, 768)[..., ::2], torch.randn(384, 448).T, torch.randn(448)
    x, weight, bias = ours = [each.requires_grad_() for each in given]
    exact = [each.detach().double().requires_grad_() for each in given]
    y, wanted = linear(x, weight, bias), exact[0] @ exact[1].T + exact[2]
    assert y.shape == wanted.shape
    pull = torch.randn(448).expand_as(y)
    found = y, *torch.autograd.grad(y, ours, pull)
    true = wanted, *torch.autograd.grad(wanted, exact, pull.double())
    for one, other in zip(found, true, strict=True):
        torch.testing.assert_close(one.double(), other, rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("groups", [(), (1,), (2,)])
def test_products_over_many_rows(groups):
    x, y = torch.randn(*groups, ROWS, 640), torch.randn(*groups, ROWS, 384)
    assert_near(product(x.mT, y), x.double().mT @ y.double())
    twice = gram(x, into=gram(x))
    assert_near(twice.tril(), (2 * x.double().mT @ x.double()).tril())


def test_a_layer_is_quick_only_where_it_is_asked_to_be(by_onednn):
    layer, x = nn.Linear(384, 384), torch.randn(130, 384)

    def goes_to_onednn():
        with profile() as seen:
            y = layer(x)
        assert_near(y, x.double() @ layer.weight.double().T + layer.bias.double())
        return any(event.name == "mkldnn::_linear_pointwise" for event in seen.events())

    assert not goes_to_onednn()
    with quick_linears():
        assert goes_to_onednn() == by_onednn
