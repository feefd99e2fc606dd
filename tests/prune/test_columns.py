import pytest
import torch
from torch import nn

import secateur
from secateur.spec.errors import InvalidRequestError
from tests.prune.kit import RGB, Kit, Net, flags
from tests.prune.pieces import A, compose


def run(net, *steps):
    model = secateur.capture(net.eval(), torch.randn(2, 3, 4, 4))
    return secateur.run(steps, model=model)


def columns(net):
    return {layer.name: layer.columns for layer in run(net, {"type": "analyze"}).steps[0].layers}


def assert_norms(reported, norms):
    assert (reported.width, reported.live) == (len(norms), int(norms.count_nonzero()))
    found = reported.min_norm, reported.mean_norm, reported.max_norm
    assert found == pytest.approx([f(norms).item() for f in (torch.min, torch.mean, torch.max)])


@pytest.mark.parametrize("channels_last", [False, True])
def test_after_a_flatten_a_column_is_a_channels_whole_block(channels_last):
    def forward(s, x):
        y = s.conv(x).relu()
        return s.fc((y.permute(0, 2, 3, 1) if channels_last else y).flatten(1))

    fc = nn.Linear(96, 5)
    blocks = fc.weight.data.view(5, 16, 6).mT if channels_last else fc.weight.data.view(5, 6, 16)
    blocks[:, 2] = 0
    assert_norms(
        columns(Net(forward, conv=nn.Conv2d(3, 6, 1), fc=fc))["fc"], blocks.square().sum((0, 2))
    )


def test_a_separable_pair_has_one_column_for_each_input():
    k = Kit(narrow=False)
    net = nn.Sequential(k.conv(RGB, A), k.depthwise(A), nn.ReLU(), k.conv(A, flags(5), 1))
    norms = net[1].weight.square().sum((1, 2, 3)) + net[3].weight.square().sum((0, 2, 3))
    assert_norms(columns(net)["3"], norms)


def test_each_reader_of_a_residual_stream_has_columns_of_its_own():
    net = compose(Kit(narrow=False), ["residual"])
    net[1].a[0].weight.data[:, 0] = 0
    found = columns(net)
    assert_norms(found["1.a.0"], net[1].a[0].weight.square().sum((0, 2, 3)))
    assert (found["1.a.0"].live, found["2.3"].live) == (5, 6)


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 4, 1))


@pytest.mark.parametrize("keep", [3, 0.5])
def test_projection_keeps_the_strongest_columns_with_ties_by_index(keep):
    net = chain()
    net[2].weight.data[:] = torch.tensor([1.0, 3, 2, 2, 0.5, -4]).view(1, 6, 1, 1)
    weight = run(net, {"type": "project", "keep": {"2": keep}}).model.state_dict()["2.weight"]
    assert weight[0].flatten().tolist() == [0, 3, 2, 0, 0, -4]


def test_idle_filters_can_be_zeroed_and_then_cut_with_no_change_in_output():
    step, x = {"type": "project", "keep": {"2": 2}}, torch.randn(5, 3, 4, 4)
    projected = run(chain(), step).model
    zeroed = run(chain(), step | {"zero_filters": True})
    cut = run(chain(), step, {"type": "prune", "method": "dead"}).model
    assert zeroed.steps[0].zeroed_filters == {"0": 4}
    assert zeroed.model.state_dict()["0.weight"].flatten(1).any(1).sum() == 2
    assert cut.state_dict()["0.weight"].shape == (2, 3, 3, 3)
    torch.testing.assert_close([zeroed.model(x), cut(x)], [projected(x)] * 2)


def test_dead_channels_under_a_layer_norm_stay_since_cutting_them_would_show():
    net = compose(Kit(narrow=False), ["attention_by_unbind"])
    pruned, x = run(net, {"type": "prune", "method": "dead"}).model, torch.randn(3, 3, 4, 4)
    assert pruned.state_dict()["1.qkv.weight"].shape == (27, 8)
    torch.testing.assert_close(pruned(x), net(x))


@pytest.mark.parametrize(
    ("keep", "message"),
    [({"2": 7}, "has 6 input channels"), ({"9": 1}, "matches no layer"), ({"2": 1.5}, "a share")],
)
def test_a_projection_that_cannot_be_is_refused(keep, message):
    with pytest.raises(InvalidRequestError, match=message):
        run(chain(), {"type": "project", "keep": keep})
