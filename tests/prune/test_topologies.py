"""The dead-channel check: pruning a wide net must give exactly the narrow one built by hand."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import secateur
from secateur.model.graph import leaves
from tests.prune.kit import RGB, Kit, Net, flags
from tests.prune.pieces import FUSED, PIECES, A, B, C, compose

IMAGE = (3, 4, 4)
CHANGE_STATISTICS = ("group_norm", "layer_norm", "attention")


@pytest.fixture(autouse=True, scope="module")
def unsized():
    """Only for the size of its file, a job would take many through torch's slow ONNX exporter."""
    with mock.patch("secateur.pipeline.timing.deployed", lambda model: None):
        yield


def count(net):
    return sum(parameter.numel() for parameter in net.parameters())


def assert_agree(first, second, size, batches=(1, 2, 17)):
    for batch in batches:
        x = torch.randn(batch, *size, generator=torch.Generator().manual_seed(batch))
        ours, theirs = list(leaves(first(x))), tree_leaves(second(x))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def check(build, tmp_path=None, size=IMAGE, exact=True, data=None, method=None):
    wide, narrow = (build(Kit(narrow)).eval() for narrow in (False, True))
    model = secateur.capture(wide, torch.randn(1, *size))
    step = {"type": "prune", "budget": {"params": count(narrow) / count(wide)}, "method": method}
    result = secateur.run([step], model=model, dataset=data)
    pruned = result.model

    assert not [note for note in result.notes if "trial cut" in note]
    torch.testing.assert_close(dict(pruned.state_dict()), dict(narrow.state_dict()), atol=0, rtol=0)
    assert result.steps[0].remaining["macs"] == result.after.macs / result.before.macs
    assert_agree(pruned, narrow, size)
    if exact:
        assert_agree(pruned, wide, size)
    if tmp_path:
        loaded = secateur.load_model(pruned.save(tmp_path / "model.safetensors"))
        assert_agree(loaded, narrow, size, batches=[3])
        assert count(loaded) == count(narrow)
        sum(out.square().sum() for out in leaves(loaded.train()(loaded.example(4)))).backward()
        assert all(parameter.grad is not None for parameter in loaded.parameters())
    return pruned


@pytest.mark.parametrize("name", PIECES)
def test_each_piece_loses_exactly_its_dead_channels(name, tmp_path):
    exact = not name.startswith(CHANGE_STATISTICS)
    check(lambda k: compose(k, [name]), tmp_path, exact=exact)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(PIECES)), min_size=2, max_size=4))
def test_random_graphs_lose_exactly_their_dead_channels(names):
    exact = not any(name.startswith(CHANGE_STATISTICS) for name in names)
    check(lambda k: compose(k, names), exact=exact)


@pytest.mark.parametrize("method", ["refit", "taylor"])
def test_methods_with_data_take_dead_channels_first_too(method):
    data = secateur.load_dataset({"x_train": torch.randn(40, *IMAGE)})
    check(lambda k: compose(k, ["residual", "grouped"]), data=data, method=method)


def flattened(flatten, order):
    def build(k):
        columns = order(A[:, None].expand(8, 16))
        parts = {"a": k.block(RGB, A), "fc": k.linear(columns.flatten(), flags(5))}
        return Net(lambda s, x: s.fc(flatten(s.a(x), k.n(A))), **parts)

    return build


@pytest.mark.parametrize(
    "build",
    [
        flattened(lambda x, _: x.flatten(1), lambda columns: columns),
        flattened(lambda x, _: x.permute(0, 2, 3, 1).flatten(1), lambda columns: columns.T),
        flattened(lambda x, width: x.view(-1, width * 16), lambda columns: columns),
    ],
    ids=["nchw", "nhwc", "literal"],
)
def test_a_flatten_loses_whole_blocks_of_columns(build, tmp_path):
    check(build, tmp_path)


def test_the_raw_input_stays_in_a_concat(tmp_path):
    def build(k):
        layer, c = PIECES["nested_concat"](k, RGB)
        return nn.Sequential(layer, k.head(c))

    check(build, tmp_path)


def test_vectors_and_signals_work_like_images(tmp_path):
    def mlp(k):
        norm = k.norm(A, nn.BatchNorm1d)
        return nn.Sequential(k.linear(flags(7), A), norm, nn.ReLU(), k.linear(A, flags(2)))

    def signal(k):
        layers = k.conv(RGB, A, rank=1), nn.MaxPool1d(2), k.conv(A, B, rank=1), nn.Flatten()
        return nn.Sequential(*layers, k.linear(B.repeat_interleave(5), flags(2)))

    check(mlp, tmp_path, size=(7,))
    check(signal, tmp_path, size=(3, 10))


@pytest.mark.parametrize("pack", [lambda a, b: (a, [b]), lambda a, b: {"out": a, "aux": b}])
def test_several_outputs_keep_their_structure(pack, tmp_path):
    def build(k):
        def forward(s, x):
            y = s.trunk(x)
            return pack(s.head(y), s.side(y))

        return Net(forward, trunk=k.block(RGB, A), head=k.head(A), side=k.conv(A, flags(4)))

    output = check(build, tmp_path)(torch.zeros(1, *IMAGE))
    assert isinstance(output, type(pack(0, 0)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_loses_whole_heads(need_weights):
    torch.manual_seed(0)
    attention = nn.MultiheadAttention(12, 4, batch_first=True)
    nn.init.normal_(attention.in_proj_bias)
    attention.out_proj.weight.data[:, ~FUSED] = 0

    def forward(s, x):
        return s.attention(x, x, x, need_weights=need_weights)[0].mean(1)

    wide = Net(forward, attention=attention).eval()
    model = secateur.capture(wide, torch.randn(2, 5, 12))
    pruned = secateur.run([{"type": "prune", "method": "dead"}], model=model).model
    assert torch.equal(pruned.attention.in_proj_weight, attention.in_proj_weight[FUSED.repeat(3)])
    assert_agree(pruned, wide, (5, 12))


def test_an_operator_without_a_rule_freezes_only_its_own_channels():
    def build(k):
        def forward(s, x):
            return s.head(s.c(s.b(s.a(x)).sort(dim=1).values))

        whole = flags(6)
        parts = {"a": k.block(RGB, A), "b": k.block(A, whole), "c": k.block(whole, C)}
        return Net(forward, head=k.head(C), **parts)

    groups = secateur.run([{"type": "analyze"}], model=check(build)).steps[0].groups
    frozen = {group.layers[0]: group.frozen for group in groups if group.frozen}
    assert list(frozen) == ["b.0", "head.3"]
    assert "aten.sort" in frozen["b.0"]


def test_groups_stay_equal_when_the_dead_channels_are_all_in_one():
    k, inputs = Kit(narrow=False), flags(12, 0, 1)
    net = nn.Sequential(k.block(RGB, inputs), k.conv(inputs, flags(6), groups=3)).eval()
    model = secateur.capture(net, torch.randn(2, *IMAGE))
    pruned = secateur.run([{"type": "prune", "budget": {"macs": 0.5}}], model=model).model
    grouped = pruned.get_submodule("1")
    assert (grouped.groups, grouped.in_channels) == (3, 6)
    assert torch.equal(grouped.weight[:2], net[1].weight[:2, 2:])


def test_an_axis_cut_to_one_channel_is_not_squeezed_away():
    def build(k):
        one = flags(4, 0, 1, 3)
        parts = {"a": k.block(RGB, one), "fc": k.linear(one, flags(5))}
        return Net(
            lambda s, x: s.fc(s.a(x).mean((2, 3), True).squeeze((1, 2, 3)).view(-1, k.n(one))),
            **parts,
        )

    check(build)
