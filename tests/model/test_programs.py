"""Reading a user's `.pt2`."""

import pytest
import torch
from torch import nn

from secateur import load_model
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from tests.model.nets import Net, assert_same, convnet, export, inputs, transformer, two_headed

NETS = {"convnet": convnet, "transformer": transformer, "two_headed": two_headed}


@pytest.fixture(autouse=True)
def without_torchs_loader(monkeypatch):
    for module in (torch, torch.export):
        monkeypatch.setattr(module, "load", lambda *args, **kwargs: pytest.fail("it was called"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("batch", [None, 1, 4])
@pytest.mark.parametrize("name", NETS)
def test_a_program_becomes_the_same_model_at_any_batch(path, name, batch, decompose):
    net = NETS[name]()
    model = load_model(export(net, path, batch, decompose))
    assert_same(model, net, batches=(1, 2, 17))
    assert model.state_dict().keys() == net.state_dict().keys()
    assert ("Freed" in "".join(model.card.notes)) == bool(batch)
    for key, layer in net.named_children():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.LayerNorm):
            assert type(model._modules[key]) is type(layer)


@pytest.mark.parametrize("decompose", [False, True])
def test_it_trains_as_its_source_does(path, decompose):
    net = convnet()
    model = load_model(export(net, path, decompose=decompose))
    assert_same(model.train(), net.train())
    torch.testing.assert_close(model.state_dict(), net.state_dict())


def test_a_shared_layer_stays_shared(path):
    model = load_model(export(two_headed(), path))
    assert model.tensor("layers.weight") is model.tensor("again.weight")


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: x.flatten(1) - x.flatten(1).mean(0),
        lambda net, x: torch.stack([x[0].flatten(), x[1].flatten()]),
    ],
)
def test_a_batch_that_cannot_be_freed_gets_the_line_that_frees_it(path, forward):
    with pytest.raises(
        InvalidModelError, match=r"dynamic_shapes=\(\{0: torch.export.Dim.AUTO\},\)"
    ):
        load_model(export(Net(forward), path, batch=2))


@pytest.mark.parametrize("decompose", [False, True])
def test_training_mode_is_refused_with_the_fix(path, decompose):
    with pytest.raises(InvalidModelError, match=r"model\.eval\(\)"):
        load_model(export(convnet().train(), path, decompose=decompose))


def test_a_decomposed_pool_of_a_channels_last_tensor(path):
    pool = nn.AdaptiveAvgPool2d(1)
    net = Net(lambda net, x: pool(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)) * 2)
    assert_same(load_model(export(net, path, decompose=True)), net)


def test_half_precision(path):
    example = inputs(2).half()
    torch.export.save(torch.export.export(convnet().half(), (example,)), path)
    assert_same(load_model(path), convnet().half().float())


def test_input_size_chooses_among_free_sides_only(path):
    net = Net(
        lambda net, x: net.conv(x).reshape(x.shape[0], 2, -1).mean(2), conv=nn.Conv2d(3, 2, 3)
    )
    free = dict.fromkeys([0, 2, 3], torch.export.Dim.AUTO)
    torch.export.save(torch.export.export(net, (inputs(2),), dynamic_shapes=(free,)), path)
    assert load_model(path).card.input_size == (3, 8, 8)
    assert_same(load_model(path, input_size=(3, 12, 10)), net, size=(3, 12, 10))
    with pytest.raises(InvalidRequestError, match="input_size"):
        load_model(path, input_size=(1, 8, 8))


def test_two_inputs_keep_their_names(path):
    net, (left, right) = nn.Bilinear(2, 2, 2), torch.randn(2, 3, 2)
    torch.export.save(torch.export.export(net, (left, right)), path)
    torch.testing.assert_close(load_model(path)(input2=right, input1=left), net(left, right))


def test_control_flow_is_refused_by_name(path):
    net = Net(lambda net, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    with pytest.raises(InvalidModelError, match=r"higher_order\.cond"):
        load_model(export(net, path, batch=2))
