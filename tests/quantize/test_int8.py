import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import secateur
from secateur.model.module import Model
from secateur.quantize.folding import fold
from secateur.quantize.quantizer import Quantizer, sketch
from secateur.spec.errors import ExportError, InvalidModelError
from tests.inputs.nets import sentences, tensors, text_data, trained_bert
from tests.model.nets import Net
from tests.quantize.kit import answers, error, kernels, prepared
from tests.speed.rig import run, trained
from tests.train.lab import colours


class Shuffle(nn.Module):
    """Splits, depthwise layers, a shared layer, a computed weight and a plain product."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU6())
        self.branch = nn.Sequential(
            *(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16)),
            *(nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1, groups=2), nn.ReLU()),
        )
        self.twice = nn.Conv2d(32, 32, 1)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 32, 1))
        self.head = nn.Parameter(torch.randn(32, 5))
        for norm in (self.stem[1], self.branch[3]):
            norm.running_var.uniform_(0.2, 2)
            norm.running_mean.normal_(0, 0.1)

    def forward(self, x):
        kept, x = self.stem(x).chunk(2, 1)
        x = torch.cat([kept, self.branch(x)], 1)
        x = x.reshape(-1, 2, 16, 6, 6).transpose(1, 2).reshape(-1, 32, 6, 6)
        return self.normed(self.twice(self.twice(x).relu())).flatten(2).mT @ self.head


def test_the_file_computes_the_simulated_graph_in_integer_kernels(tmp_path):
    net, model, context, x = prepared(Shuffle, 3, 6, 6)
    quantizer = Quantizer(model, context)
    assert error(quantizer.scheme.model(x).detach(), net(x)) < 1e-5  # folded and equalised
    quantized = quantizer.convert()
    form = quantized.quantization
    simulated = Model(form.graph, form.all_tensors(model.tensors()), model.card)
    onnx.checker.check_model(quantized.int8, full_check=True)
    # They differ only where a value lies on a tie, which each side may break either way.
    assert ((answers(quantized.int8, x) - simulated(x)).abs() < 1e-5).float().mean() > 0.8
    assert error(answers(quantized.int8, x), net(x)) < 0.03
    for file in (quantized.int8, sketch(model, "int8").int8):
        run = kernels(file, tmp_path)
        assert (run["QLinearConv"], run["QLinearConcat"]) == (7, 1)
        assert not run.keys() & {"Conv", "MatMul", "Gemm", "Clip", "Relu"}
        assert len(file) == pytest.approx(len(quantized.int8), abs=512)
    for spared in quantizer.layers[1:3]:
        assert error(answers(quantizer.convert([spared]).int8, x), net(x)) < 0.03


def test_frozen_norms_leave_no_float_arithmetic_between_integer_kernels(tmp_path):
    def build():
        norm = FrozenBatchNorm2d(16)
        for buffer in norm.buffers():
            buffer.uniform_(0.2, 2)
        return nn.Sequential(nn.Conv2d(3, 16, 3), norm, nn.ReLU(), nn.Conv2d(16, 4, 1))

    net, model, context, x = prepared(build, 3, 6, 6)
    file = Quantizer(model, context).convert().int8
    assert error(answers(file, x), net(x)) < 0.03
    assert not kernels(file, tmp_path).keys() & {"Mul", "Add", "Relu"}


@pytest.mark.parametrize(
    ("after", "left"),
    [
        (lambda y, c: (c[:, None, None] * y - 2) / c.view(1, 4, 1, 1) + 0.5, 0),
        (lambda y, c: y * c, 1),  # along the width, which is as long as the channels
        (lambda y, c: c[:, None, None] / y.exp(), 2),
        (lambda y, c: torch.sub(c[:, None, None], y), 1),
        (lambda y, c: y * 2 + y, 2),
        (lambda y, c: y * c.view(4, 1, 1, 1, 1).transpose(0, 2), 1),  # adds an axis
    ],
)
def test_only_what_scales_or_shifts_each_channel_is_folded(after, left):
    def build():
        parts = {"conv": nn.Conv2d(3, 4, 3), "c": nn.Parameter(torch.rand(4) + 1)}
        return Net(lambda net, x: after(net.conv(x), net.c), **parts)

    net, model, _, x = prepared(build, 3, 6, 6)
    folded, _ = fold(model)
    assert error(folded(x).detach(), net(x)) < 1e-5
    assert sum(n.kind in ("mul", "div", "add", "sub", "exp") for n in folded.graph.nodes) == left


def test_scores_do_not_share_a_grid_with_boxes():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.box, self.score = (nn.Conv2d(*n, 1) for n in ((3, 9), (9, 4), (9, 3)))
            self.box.bias.data += 300

        def forward(self, x):
            x = self.body(x).relu()
            return torch.cat([self.box(x).relu(), self.score(x).sigmoid()], 1).flatten(2)

    net, model, context, x = prepared(Detector, 3, 6, 6)
    scores = answers(Quantizer(model, context).convert().int8, x)[:, 4:]
    assert (scores - net(x)[:, 4:]).abs().max() < 0.05


def test_a_transposed_convolution_is_not_rounded_for_nothing():
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2, 2))

    _, model, context, _ = prepared(build, 3, 4, 4)
    graph = onnx.load_from_string(Quantizer(model, context).convert().int8).graph
    (node,) = (node for node in graph.node if node.op_type == "ConvTranspose")
    assert {t.name: t.data_type for t in graph.initializer}[node.input[1]] == onnx.TensorProto.FLOAT


def test_text_at_another_length_with_its_table_in_int8(tmp_path):
    result = run("quantize", trained_bert(), text_data(padding=7))
    inputs = tensors(sentences(5, 9, length=20)[0])
    wanted = trained_bert()(inputs).logits
    assert error(answers(result.model.int8, *inputs.values()), wanted) < 0.02
    run_as = kernels(result.model.int8, tmp_path)
    assert run_as["MatMulIntegerToFloat"] + run_as["QGemm"] == 14
    assert "bert.embeddings.word_embeddings.weight" in result.model.quantization.weights


@pytest.mark.parametrize(("processor", "largest"), [("any", 64), ("arm", 127)])
def test_the_weights_bits_follow_the_target_and_not_this_machine(processor, largest):
    result = run("quantize", trained(), colours(), job={"target": {"processor": processor}})
    stored = onnx.load_from_string(result.model.int8).graph.initializer
    codes = [onnx.numpy_helper.to_array(t) for t in stored if t.data_type == onnx.TensorProto.INT8]
    assert max(abs(each).max() for each in codes) == largest
    assert ("safe on any" in result.steps[0].safety) == (processor == "any")
    assert result.after.loss == pytest.approx(result.before.loss, rel=0.03)


def test_it_is_stored_with_the_model_and_lapses_when_the_weights_change(tmp_path):
    model = run("quantize", trained(), colours()).model
    loaded, x = secateur.load_model(model.save(tmp_path / "m.safetensors")), model.example(4)
    assert torch.equal(answers(loaded.int8, x), answers(model.int8, x))
    assert list(loaded.state_dict()) == list(trained().state_dict())
    model.tensor("head.bias").data += 1
    assert model.int8 is None
    with pytest.raises(ExportError, match="weights have changed"):
        model.save(tmp_path / "stale.int8.onnx")
    assert secateur.load_model(model.save(tmp_path / "m.safetensors")).int8 is None


def test_a_stored_weight_beyond_its_bits_is_refused(tmp_path):
    model = run("quantize", trained(), colours()).model
    model.quantization.weights["head.weight"].codes[0, 0] = 100
    with pytest.raises(ExportError, match=r"head\.weight' is malformed") as refusal:
        model.save(tmp_path / "m.safetensors")
    assert isinstance(refusal.value.__cause__, InvalidModelError)


@pytest.mark.parametrize("counts_padding", [True, False])
def test_rewrites_for_faster_kernels_keep_the_function(counts_padding):
    def pooling():
        pool = nn.AvgPool2d(3, 2, 1, count_include_pad=counts_padding)
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), pool, nn.Conv2d(16, 8, 1))

    _, model, context, x = prepared(pooling, 3, 9, 9)
    quantized = Quantizer(model, context).convert()
    form, graph = quantized.quantization, onnx.load_from_string(quantized.int8).graph
    simulated = Model(form.graph, form.all_tensors(model.tensors()), model.card)
    onnx.checker.check_model(quantized.int8, full_check=True)
    assert ((answers(quantized.int8, x) - simulated(x)).abs() < 1e-5).float().mean() > 0.95
    assert [16, 4, 3, 3] in [list(tensor.dims) for tensor in graph.initializer]
    assert any(node.op_type == "AveragePool" for node in graph.node) != counts_padding
