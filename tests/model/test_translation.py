"""The quick ONNX writer, rule by rule, against torch."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secateur import capture
from secateur.runtimes.onnx_export import serialise, translate_onnx
from secateur.runtimes.ort import load_onnx
from tests.model.nets import Net, inputs, transformer


def chain(*layers):
    return Net(lambda net, x: net.body(x), body=nn.Sequential(*layers))


def branches(*functions):
    return Net(lambda net, x: tuple(function(x) for function in functions))


def recurrent():
    def forward(net, x):
        y, (h, c) = net.lstm(x.mean(1)[:, :2])
        z, last = net.gru(y.transpose(0, 1))
        return net.plain(z)[0].transpose(0, 1), (h + 2 * c).transpose(0, 1), last[-1]

    lstm = nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True)
    plain = nn.RNN(4, 2, nonlinearity="relu", bias=False, bidirectional=True)
    return Net(forward, lstm=lstm, gru=nn.GRU(6, 4), plain=plain)


NETS = {
    "convolutions": lambda: chain(
        nn.Conv2d(3, 6, (3, 1), stride=(2, 1), padding=(2, 0), dilation=(2, 1), groups=3),
        nn.BatchNorm2d(6, eps=0.1, affine=False),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1, groups=2, bias=False),
        nn.GroupNorm(2, 4, eps=0.1),
        nn.Flatten(2),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3, padding=1)),
        nn.LayerNorm([2, 128], eps=0.1, bias=False),
        nn.Linear(128, 3),
    ),
    "activations": lambda: branches(
        *(F.relu, F.relu6, F.hardtanh, F.silu, F.hardswish, F.hardsigmoid, torch.tanh, F.gelu),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(x, 0.3),
        lambda x: x.softmax(1) * 2 - x.log_softmax(-1) / (x.sigmoid() + 1),
    ),
    "pools": lambda: branches(
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, padding=1, dilation=2),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (2, 4)),
        lambda x: F.adaptive_avg_pool2d(x, 1).squeeze(3),
        lambda x: x.mean((2, 3)) + x.sum((-1, -2), keepdim=True).flatten(1),
    ),
    "resizing": lambda: branches(
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (11, 5)),
        lambda x: F.interpolate(x, (11, 5), mode="bilinear"),
        lambda x: F.interpolate(x, (11, 5), mode="bilinear", align_corners=True),
    ),
    "movement": lambda: branches(
        lambda x: F.pad(x[:, 1:, ::2, :-3], (1, 0, 0, 2, 3, 1), value=0.5),
        lambda x: torch.cat(x.split([1, 2], 1)[::-1], 1).permute(0, 3, 1, -2)[:, -1],
        lambda x: F.pad(x, (1, 0, 2, 3), mode="reflect") + F.pad(x.mT, (0, 1, 5, 0), "replicate"),
        lambda x: F.pixel_shuffle(x.reshape(-1, 12, 4, 4), 2),
        lambda x: F.grid_sample(x, x[..., :2], padding_mode="border", align_corners=False),
        lambda x: x.unbind(2)[3].unsqueeze(1).expand(-1, 2, -1, -1),
        lambda x: x.reshape(x.shape[0] * 3, 64).unflatten(1, (4, 16)),
        lambda x: F.scaled_dot_product_attention(x, x, x, torch.eye(8), scale=0.2) @ x,
    ),
    "integers and booleans": lambda: branches(
        lambda x: ((x * 4).long().div(3, rounding_mode="floor").abs() + x.shape[0]) / 2,
        lambda x: (x > 0).cumsum(1).clamp(1, 2) * x.masked_fill((x <= 1) & ~(x != x.abs()), 3),
        lambda x: torch.where(x.long() == 0, torch.arange(x.shape[0])[:, None, None, None], x),
        lambda x: x[torch.arange(x.shape[0])[:, None], (x[:, 0, 0] > 0).long()],
        lambda x: (x * 4).long() % 3,
        lambda x: x.argmax(1) - x.argmin(-3, keepdim=True)[:, 0],
        lambda x: torch.mul(*x.max(2)) + torch.add(*x.min(-2)),
        lambda x: x.gather(2, (x > 0).long()).repeat(2, 1, 1, 1, 2).amax(0),
        lambda x: torch.stack([F.normalize(x, dim=1), torch.full_like(x, 2).minimum(x) ** 2], 1),
        lambda x: F.scaled_dot_product_attention(x, x, x, (x > 0) | torch.eye(8).bool()),
    ),
    "recurrent": recurrent,
    "transformer": transformer,
}


@pytest.mark.parametrize("name", NETS)
def test_rules_compute_what_torch_does(tmp_path, name):
    net = NETS[name]()
    model = capture(net, inputs())
    (tmp_path / "m.onnx").write_bytes(serialise(translate_onnx(model), model))
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    for batch in (1, 17):
        expected = net(inputs(batch))
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        actual = load_onnx((tmp_path / "m.onnx").read_bytes())(inputs(batch))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_an_operator_with_no_rule_is_declined():
    with pytest.raises(NotImplementedError):
        translate_onnx(capture(branches(torch.lgamma), inputs()))
