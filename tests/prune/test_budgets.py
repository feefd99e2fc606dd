import re
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import secateur
from secateur.channels import rules
from secateur.channels.analysis import analyse
from secateur.channels.rules.elementwise import same_as_first
from secateur.spec.errors import BudgetError, InvalidRequestError
from tests.prune.kit import Net


def plain_net(widths=(16, 24, 32)):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in zip((3, *widths), widths, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(*layers, *head).eval()


def capture(net, batch=2):
    return secateur.capture(net, torch.randn(batch, 3, 8, 8))


def prune(model, budget, **options):
    return secateur.run([{"type": "prune", "budget": budget, **options}], model=model)


def widths(model):
    return [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)]


def torch_macs(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 8, 8))
    return counter.get_total_flops() // 2


@pytest.fixture(scope="module")
def model():
    return capture(plain_net())


@pytest.mark.parametrize("share", [0.9, 0.5, 0.2])
def test_a_macs_budget_is_met_closely_by_torchs_own_count(model, share):
    result = prune(model, {"macs": share})
    assert result.after.macs == torch_macs(result.model)
    assert share - 0.04 < torch_macs(result.model) / torch_macs(plain_net()) <= share


def test_several_budgets_all_hold(model):
    result = prune(model, {"macs": 0.8, "params": 0.3})
    assert result.after.macs <= 0.8 * result.before.macs
    assert 0.26 < result.after.params / result.before.params <= 0.3


def test_a_budget_of_one_changes_nothing(model):
    torch.testing.assert_close(prune(model, {"macs": 1}).model.state_dict(), model.state_dict())


def test_a_pruned_model_can_be_pruned_again(model):
    twice = prune(prune(model, {"macs": 0.5}).model, {"macs": 0.5})
    assert twice.after.macs <= torch_macs(model) / 4


def test_a_layer_of_tiny_weights_is_cut_like_any_other(model):
    faint = plain_net()
    faint[3].weight.data *= 1e-4
    assert widths(prune(capture(faint), {"macs": 0.1}).model) == widths(
        prune(model, {"macs": 0.1}).model
    )


def test_frozen_weights_and_a_batch_of_one_give_the_same_plan(model):
    other = capture(plain_net().requires_grad_(False), batch=1)
    first, second = (prune(m, {"macs": 0.5}).model.state_dict() for m in (model, other))
    torch.testing.assert_close(first, second)


def test_a_budget_out_of_reach_names_one_that_works(model):
    with pytest.raises(BudgetError, match="smallest reachable") as refusal:
        prune(model, {"macs": 1e-4})
    least = float(re.search(r"reachable is ([\d.]+\d)", str(refusal.value))[1])
    assert least == pytest.approx(torch_macs(plain_net((1, 1, 1))) / torch_macs(model), rel=1e-3)
    assert widths(prune(model, {"macs": least}).model) == [1, 1, 1]
    assert (
        secateur.run([{"type": "analyze"}], model=model).steps[0].smallest_budget["macs"] == least
    )


def test_aligned_widths_are_multiples():
    result = prune(capture(plain_net((20, 30, 44))), {"macs": 0.2}, align=8)
    assert all(width % 8 == 0 for width in widths(result.model))


@pytest.mark.parametrize("scope", [{"include": ["3"]}, {"exclude": ["0", "7"]}])
def test_only_layers_in_scope_lose_outputs(model, scope):
    assert widths(prune(model, {"macs": 0.6}, **scope).model) == [16, 13, 32]


def test_a_pattern_that_matches_nothing_is_refused(model):
    with pytest.raises(InvalidRequestError, match=r"steps\[0\].*exclude: 'conv\*' matches no"):
        prune(model, {"macs": 0.5}, exclude=["conv*"])


def test_analysis_gives_each_groups_share(model):
    analysis = secateur.run([{"type": "analyze"}], model=model).steps[0]
    first, total = analysis.groups[0], torch_macs(model)
    assert (first.layers, first.readers, first.width) == (("0",), ("3",), 16)
    assert first.macs_share == pytest.approx(64 * 9 * 16 * (3 + 24) / total)
    assert sum(layer.macs for layer in analysis.layers) == total
    assert [group.frozen for group in analysis.groups][2:] == [
        None,
        "they are outputs of the model",
    ]


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("roll", lambda x: x.roll(3, 1)),
        ("index_select", lambda x: x.index_select(1, torch.arange(16))),
    ],
    ids=["wrong answer", "crash"],
)
def test_a_wrong_rule_freezes_its_group_and_the_others_pay(monkeypatch, operator, function):
    monkeypatch.setitem(rules.RULES, operator, same_as_first)
    net = plain_net()
    wrapped = Net(lambda s, x: s.back(function(s.front(x))), front=net[:3], back=net[3:])
    result = prune(capture(wrapped), {"macs": 0.5})
    assert widths(result.model)[0] == 16
    assert result.after.macs <= result.before.macs / 2
    assert any("trial cut failed" in note for note in result.notes)
    assert result.steps[0].frozen[0].layers == ("front.0",)


def test_analysis_work_grows_linearly_with_depth():
    def calls(blocks):
        def block():
            return Net(lambda s, x: x + s.b(s.a(x)), a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 3, 1))

        deep = capture(
            nn.Sequential(nn.Conv2d(3, 3, 1), *(block() for _ in range(blocks)), nn.Conv2d(3, 2, 1))
        )
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            groups = analyse(deep).groups
        finally:
            sys.setprofile(None)
        assert len(groups) == blocks + 1
        return len(events)

    assert calls(200) < 11 * calls(20)
