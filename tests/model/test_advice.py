"""What loading infers about a model, and the advice that a refusal gives."""

import pytest
import torch
from torch import nn

import secateur
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from tests.model.nets import Net, inputs


def test_a_bare_name_is_pointed_to_its_library():
    with pytest.raises(InvalidRequestError, match="mean 'torchvision:resnet18' or 'timm:resnet18'"):
        secateur.load_model(architecture="resnet18")


def test_a_layer_past_the_limit_is_never_allocated():
    with pytest.raises(InvalidModelError, match="bytes of tensors; use a smaller `input_size`"):
        secateur.load_model(architecture="mlp", input_size=[3, 4096, 4096])


def test_memory_that_runs_out_is_not_blamed_on_the_module():
    def forward(net, x):
        return x + (1 if torch.compiler.is_exporting() else torch.ones(2**60, dtype=torch.bool))

    with pytest.raises(InvalidRequestError, match="input_size: memory ran out"):
        secateur.capture(Net(forward), inputs())


def test_a_head_that_ends_in_a_decision_is_not_cut():
    net = Net(lambda net, x: net.fc(x.flatten(1)).argmax(1), fc=nn.Linear(192, 3))
    with pytest.raises(InvalidRequestError, match="returns a decision"):
        secateur.capture(net, inputs(), classes=list("abc"), keep_classes=["c", "a"])


def test_a_failed_capture_prints_nothing(capfd):
    with pytest.raises(InvalidModelError, match=r"depends on the values.*test_advice\.py"):
        secateur.capture(Net(lambda net, x: x if x.sum() > 0 else -x), inputs())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("mode", "share", "resize"),
    [("center", 0.875, None), ("squash", 1.0, "stretch"), ("border", 1.15, "letterbox")],
)
def test_timms_crop_mode_is_kept(mode, share, resize):
    net = nn.Conv2d(3, 4, 8)
    net.pretrained_cfg = {"crop_mode": mode, "crop_pct": share}
    card = secateur.capture(net, inputs()).card
    assert (card.resize, card.crop) == (resize, share)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_a_net_that_was_trained_with_frozen_norms_is_fine_tuned(norm):
    torch.manual_seed(0)
    y = torch.arange(200) % 4
    x = torch.eye(4)[y] + 0.1 * torch.randn(200, 4)
    net = nn.Sequential(nn.Linear(4, 8), norm(8).requires_grad_(False), nn.Linear(8, 4))
    data = secateur.load_dataset({"x_train": x, "y_train": y})

    def rate():
        step = {"type": "train", "epochs": 1}
        return secateur.run([step], model=secateur.capture(net, x), dataset=data).steps[0].lr

    from_scratch, optimizer = rate(), torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert rate() < from_scratch / 2
