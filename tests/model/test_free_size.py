"""`free_size`: the model and its files run at other heights and widths."""

import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import secateur
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from tests.model.nets import CONVNET, Net, assert_same, inputs

SIZE = (3, 16, 16)


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU())


def unet():
    def forward(net, x):
        top = net.a(x)
        middle = net.b(F.max_pool2d(top, 2))
        middle = middle + F.interpolate(net.c(middle), scale_factor=2.0)
        return net.head(torch.cat([top, net.up(middle)], 1))

    parts = {"a": conv(3, 8), "b": conv(8, 8), "c": conv(8, 8, 2)}
    return Net(forward, **parts, up=nn.ConvTranspose2d(8, 8, 2, 2), head=nn.Conv2d(16, 4, 1))


def resizing():
    def forward(net, x):
        features = net.b(net.a(x))
        pooled = F.adaptive_avg_pool2d(features, 1)
        features = features + F.interpolate(pooled, features.shape[2:])
        return F.interpolate(net.head(features), x.shape[2:], mode="bilinear")

    return Net(forward, a=conv(3, 8, 2), b=conv(8, 8, 2), head=nn.Conv2d(8, 4, 1))


def upscaler():
    def forward(net, x):
        return F.pixel_shuffle(net.tail(net.a(x)), 2) + F.interpolate(x, scale_factor=2.0)

    return Net(forward, a=conv(3, 12), tail=nn.Conv2d(12, 12, 3, padding=1))


def padding_itself():
    def forward(net, x):
        batch, _, height, width = x.shape
        y = net.a(F.pad(x, [0, math.ceil(width / 4) * 4 - width, 0, -height % 4]))
        tokens = net.mix(y.view(batch, 8, y.shape[2] * y.shape[3]).mT).relu()
        y = tokens.mT.reshape(batch, 8, *y.shape[2:])
        return net.up(y)[..., :height, :width]

    return Net(forward, a=conv(3, 8, 4), mix=nn.Linear(8, 8), up=nn.ConvTranspose2d(8, 4, 4, 4))


@pytest.mark.parametrize(
    ("build", "step", "other"),
    [
        (unet, 4, (3, 12, 36)),
        (resizing, 1, (3, 11, 29)),
        (upscaler, 1, (3, 7, 21)),
        (padding_itself, 1, (3, 11, 29)),
    ],
)
def test_every_file_of_a_compressed_model_takes_another_size(build, step, other, tmp_path):
    net = build()
    model = secateur.capture(net, inputs(2, SIZE), free_size=True)
    assert (model.card.dims, model.card.size_step) == ({"height": 16, "width": 16}, step)
    assert_same(model, net, other)

    steps = [{"type": "prune", "budget": {"macs": 0.7}}, {"type": "quantize"}]
    data = secateur.load_dataset({"x": inputs(16, SIZE)})
    result = secateur.run(steps, model=model, dataset=data)
    assert result.after.macs <= 0.7 * result.before.macs
    result.save(tmp_path)

    def onnx(name):
        session = onnxruntime.InferenceSession(tmp_path / name)
        assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
        return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])

    for file in (
        onnx("model.onnx"),
        torch.export.load(tmp_path / "model.pt2").module(),
        secateur.load_model(tmp_path / "model.pt2"),
        secateur.load_model(tmp_path / "model.safetensors"),
    ):
        assert_same(file, result.model, other, batches=(1, 3))
    x = inputs(2, other)
    rounded, exact = onnx("model.int8.onnx")(x), result.model(x)
    assert (rounded - exact).norm() < 0.15 * exact.norm()


def test_an_architecture_and_a_program_are_freed_too(tmp_path):
    model = secateur.load_model(architecture="cifar_resnet20", input_size=SIZE, free_size=True)
    assert model(inputs(1, (3, 21, 40))).shape == (1, 10)

    net, shapes = unet(), ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    program = torch.export.export(net, (inputs(2, SIZE),), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "model.pt2")
    model = secateur.load_model(path, free_size=True)
    assert model.card.size_step == 4
    assert_same(model, net, (3, 8, 24))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, x: x + torch.ones(16, 16), "fix the height at 16"),
        (lambda net, x: x + 1 if x.shape[3] < 64 else x, "width is over 63"),
        (lambda net, x: x + 1 if x.shape[2] % 2 else x - 1, "at 17x18 the graph is not the module"),
        (lambda net, x: x + x.mT, "does not run on inputs of shape"),
    ],
)
def test_a_model_that_cannot_be_freed_is_refused_with_the_reason(forward, reason):
    with pytest.raises(InvalidModelError, match=f"free_size: .*{reason}"):
        secateur.capture(Net(forward), inputs(2, SIZE), free_size=True)


def test_one_side_may_be_free_alone():
    net = Net(
        lambda net, x: net.head(net.a(x).flatten(1, 2).mT), a=conv(3, 2), head=nn.Linear(32, 5)
    )
    model = secateur.capture(net, inputs(2, SIZE), free_size=True)
    assert (model.card.dims, model.card.notes[0]) == (
        {"width": 16},
        "Its layers fix the height at 16.",
    )
    assert_same(model, net, (3, 16, 41))


def test_what_has_no_size_to_free(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"free_size: .* no input of shape"):
        secateur.capture(nn.Linear(4, 2), torch.ones(2, 4), free_size=True)
    with pytest.raises(InvalidModelError, match=r"free_size: .*aten.linear"):
        secateur.load_model(**CONVNET, free_size=True)
    path = secateur.capture(upscaler(), inputs(2)).save(tmp_path / "model.safetensors")
    with pytest.raises(InvalidModelError, match="holds its one size"):
        secateur.load_model(path, free_size=True)
