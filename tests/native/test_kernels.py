from copy import deepcopy

import pytest
import torch
from torch import nn

import secateur
from secateur.model.execution import run_with_hooks


@pytest.mark.parametrize(("stride", "padding"), [(2, 0), ((3, 2), (1, 0))])
def test_a_narrow_strided_shortcut_has_right_gradients_with_channels_last(stride, padding):
    """In torch's own kernel for it, the backward pass writes beyond its memory."""
    torch.manual_seed(0)
    net, images = nn.Sequential(nn.Conv2d(3, 16, 1, stride, padding)), torch.randn(16, 3, 16, 16)
    model = secateur.capture(net, images).to(memory_format=torch.channels_last)

    def gradients(call, module, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(call(x).square().mean(), [x, *module.parameters()])

    exact = deepcopy(net).double()
    expected = [each.float() for each in gradients(exact, exact, images.double())]
    for call in (model, lambda x: run_with_hooks(model.graph, model.tensor, x)):
        for layout in (torch.channels_last, torch.contiguous_format) * 10:
            got = gradients(call, model, images.contiguous(memory_format=layout))
            torch.testing.assert_close([*got], expected)
