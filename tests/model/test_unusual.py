"""Networks that are written in unusual ways: each is captured exactly, and every step takes it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.ops import DeformConv2d

import secateur
from secateur.channels.folding import fold_weights
from secateur.cost.macs import count_macs
from secateur.model.inputs import channels_last
from tests.model.nets import CONVNET, Net, assert_same, convnet, inputs


def body():
    return nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 6, 1))


def written_through_a_slice():
    def forward(net, x):
        x[:, 0] -= 1
        rows = net.body(x).flatten(2).mT.sigmoid()
        rows[..., :2] = rows[..., :2] ** 2 * 8
        return rows.mean(1)

    return Net(forward, body=body())


def written_through_a_chunk_and_a_view():
    def forward(net, x):
        y = net.body(x)
        y.chunk(2, 1)[1].tanh_()
        y.view(y.shape[0], -1)[:, :70] *= 3
        return y.mean((2, 3))

    return Net(forward, body=body()).requires_grad_(False)  # or autograd would refuse it


def written_into_zeros():
    def forward(net, x):
        padded = torch.zeros(x.shape[0], 3, 10, 10)
        padded[:, :, 1:9, 1:9] = x
        return net.body(padded).mean((2, 3))

    return Net(forward, body=body())


def pooled_across_channels():
    def forward(net, x):
        y = F.max_pool3d(net.body(x), (2, 3, 3), 2)
        return F.avg_pool3d(y, (1, 2, 2)).flatten(1)

    return Net(forward, body=body())


def unpooled():
    def forward(net, x):
        small, places = F.max_pool2d(net.down(x), 2, return_indices=True)
        return net.up(F.max_unpool2d(net.middle(small).relu(), places, 2)).mean((2, 3))

    layers = nn.Conv2d(3, 12, 1), nn.Conv2d(12, 12, 3, padding=1), nn.Conv2d(12, 3, 1)
    return Net(forward, **dict(zip(("down", "middle", "up"), layers, strict=True)))


def deformable():
    def forward(net, x):
        y = net.body(x)
        offset, mask = net.offset(y).split([24, 12], 1)
        return net.bent(y, offset, mask.sigmoid()).mean((2, 3))

    window = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    offset, bent = nn.Conv2d(6, 36, **window), DeformConv2d(6, 4, groups=2, **window)
    return Net(forward, body=body(), offset=offset, bent=bent)


def recurrent(kind=nn.LSTM, hidden=8, **options):
    def forward(net, x):
        return net.head(net.rnn(x.mean(2))[0][:, -1])

    width = hidden * (1 + options.get("bidirectional", False))
    return Net(forward, rnn=kind(8, hidden, batch_first=True, **options), head=nn.Linear(width, 3))


def unrolled():
    def forward(net, x):
        state = None
        for row in x.mean(3).unbind(1):
            state = net.cell(row, state)
        return net.head(state[0])

    return Net(forward, cell=nn.LSTMCell(8, 8), head=nn.Linear(8, 3))


NETS = [
    written_through_a_slice,
    written_through_a_chunk_and_a_view,
    written_into_zeros,
    pooled_across_channels,
    unpooled,
    deformable,
    recurrent,
    unrolled,
]


@pytest.mark.parametrize("build", NETS)
def test_it_is_captured_exactly_and_then_pruned_and_trained(build, tmp_path, monkeypatch):
    # Only for the size of its file, a job would take each through torch's slow ONNX exporter.
    monkeypatch.setattr("secateur.pipeline.timing.deployed", lambda model: None)
    net = build()
    model = secateur.capture(net, inputs(2))
    assert_same(model, net)
    x = inputs(5)
    torch.testing.assert_close(model(*channels_last((x,))), net(x.clone()), atol=1e-4, rtol=1e-4)
    assert torch.equal(x, inputs(5))

    data = secateur.load_dataset({"x": inputs(24)})
    steps = [{"type": "prune", "budget": {"macs": 0.8}}, {"type": "distill", "epochs": 1}]
    result = secateur.run(steps, model=model, dataset=data)
    assert 0 < result.after.macs <= 0.8 * result.before.macs
    assert not [note for note in result.notes if "trial cut" in note]
    assert_same(secateur.load_model(result.model.save(tmp_path / "m.pt2")), result.model)


def test_gradients_pass_through_a_write_in_place():
    def pure(net, x):
        rows = net.body(x - torch.eye(3)[0].view(3, 1, 1)).flatten(2).mT.sigmoid()
        return torch.cat([rows[..., :2] ** 2 * 8, rows[..., 2:]], -1).mean(1)

    twins = secateur.capture(written_through_a_slice(), inputs(2)), Net(pure, body=body())
    for twin in twins:
        twin(inputs()).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in twin.parameters()] for twin in twins))


@pytest.mark.parametrize(
    ("kind", "options", "step"),
    [
        (nn.LSTM, {}, 4 * 8 * (8 + 8)),
        (nn.GRU, {"bidirectional": True, "num_layers": 2}, 2 * 3 * 8 * (8 + 8 + 16 + 8)),
        (nn.RNN, {"bias": False}, 8 * (8 + 8)),
    ],
)
def test_recurrent_layers_count_as_macs(kind, options, step):
    net = recurrent(kind, **options)
    assert count_macs(secateur.capture(net, inputs(2))) == 3 * step + net.head.weight.numel()


def chained(hidden=8):
    """Two layers of their own, read by the last state of both directions."""

    def forward(net, x):
        _, last = net.top(net.rnn(x.mean(2))[0])
        return net.head(torch.cat([last[-2], last[-1]], 1))

    options = {"batch_first": True, "bidirectional": True}
    rnn, top = nn.LSTM(8, hidden, **options), nn.GRU(2 * hidden, hidden, **options)
    return Net(forward, rnn=rnn, top=top, head=nn.Linear(2 * hidden, 3))


@pytest.mark.parametrize(
    ("build", "method", "weak"),
    [
        (partial(recurrent, nn.GRU, bidirectional=True), "magnitude", 0),
        (partial(recurrent, nn.LSTM, bidirectional=True, num_layers=2), "refit", 1e-4),
        (chained, "magnitude", 1e-4),
        (chained, "refit", 1e-4),
    ],
)
def test_a_pruned_recurrent_layer_is_a_narrower_one(build, method, weak):
    wide, narrow = build(hidden=8), build(hidden=5)
    gains = torch.tensor([1, weak, 1, 1, weak, 1, weak, 1])
    for name, tensor in wide.named_parameters():
        if tensor.ndim == 2 and not name.startswith("rnn.weight_ih_l0"):
            tensor.data *= gains.repeat(tensor.shape[1] // 8)
    dense = secateur.capture(wide, inputs(2))
    share = sum(map(torch.numel, narrow.parameters())) / sum(map(torch.numel, wide.parameters()))
    steps = [{"type": "prune", "method": method, "budget": {"params": share}}]
    data = secateur.load_dataset({"x": inputs(64)}) if method == "refit" else None
    result = secateur.run(steps, model=dense, dataset=data)
    narrow.load_state_dict(result.model.state_dict())
    torch.testing.assert_close(narrow(inputs()), wide(inputs()), atol=2e-3, rtol=0)
    assert_same(result.model, narrow)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_a_wrapper_is_taken_off(wrap):
    net = Net(lambda net, x: net.body(x), body=body())
    model = secateur.capture(wrap(net), {"x": inputs(2)})
    assert list(model.state_dict()) == list(net.state_dict())
    assert_same(model, net)


COMPUTED = {
    "pruning hooks": lambda layer: prune.l1_unstructured(layer, "weight", 0.25),
    "weight norm": parametrizations.weight_norm,
    "older weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "older spectral norm": nn.utils.spectral_norm,
}


def with_computed_weights(form):
    net = convnet()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for layer in (net.features[0], net.features[4], net.classifier):
            COMPUTED[form](layer)
    return net.eval()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", COMPUTED)
def test_computed_weights_fold_and_load_as_plain_ones(form, tmp_path):
    net, notes = with_computed_weights(form), []
    model = secateur.capture(net, inputs(2))
    assert model.state_dict().keys() == net.state_dict().keys()
    folded = fold_weights(model, notes.append)
    plain = convnet()
    plain.load_state_dict(folded.state_dict())
    assert_same(plain, net)
    assert_same(folded, net)
    assert "features.0.weight and 2 more" in notes[0]
    assert len(folded.masks) == 3 * (form == "pruning hooks")

    torch.save(net.state_dict(), path := tmp_path / "weights.pth")
    loaded = secateur.load_model(path, **CONVNET)
    assert_same(loaded, net)
    assert "Computed" in loaded.card.notes[0]


def test_pruning_hooks_make_no_difference_to_a_refit():
    hooked, plain = with_computed_weights("pruning hooks"), with_computed_weights("pruning hooks")
    for layer in (plain.features[0], plain.features[4], plain.classifier):
        prune.remove(layer, "weight")
    step, data = (
        {"type": "prune", "budget": {"macs": 0.6}},
        secateur.load_dataset({"x": inputs(64)}),
    )
    ours = secateur.run([step], model=secateur.capture(hooked, inputs(2)), dataset=data)
    steps = [{"type": "mask", "pattern": "zeros"}, step]
    theirs = secateur.run(steps, model=secateur.capture(plain, inputs(2)), dataset=data)
    assert_same(ours.model, theirs.model)
    assert any("computed from other tensors" in note for note in ours.notes)


def test_folding_never_adds_parameters():
    def forward(net, x):
        code = F.linear(x.flatten(1), net.tied)
        return F.linear(code @ net.tied, net.left @ net.right)

    shapes = {"tied": (4, 192), "left": (30, 2), "right": (2, 192)}
    net = Net(forward, **{name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()})
    model = secateur.capture(net, inputs(2))
    assert fold_weights(model, pytest.fail) is model
