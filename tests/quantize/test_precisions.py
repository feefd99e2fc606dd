from copy import deepcopy
from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

import secateur
from secateur.cost.bench import Bench
from secateur.quantize.quantizer import Quantizer
from secateur.quantize.sizes import file_size, size_limit, size_plans, spare_within
from secateur.runtimes.export import deployed, save
from secateur.runtimes.ort import deployed_file
from secateur.spec.errors import BudgetError
from secateur.spec.speed import Target
from tests.inputs.nets import sentences, tensors, text_data, trained_bert
from tests.quantize.kit import answers, error, prepared
from tests.speed.rig import run, trained
from tests.train.lab import colours, context_for


def mixer():
    return nn.Sequential(
        *(nn.Conv1d(16, 128, 3), nn.ReLU(), nn.Conv1d(128, 128, 3), nn.Flatten(2)),
        *(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 192)),
    )


@pytest.mark.parametrize(
    ("precision", "share", "most"), [("fp16", 0.53, 1e-3), ("int4", 0.17, 0.1)]
)
def test_a_smaller_file_with_nearly_the_same_answers(precision, share, most, tmp_path):
    net, model, context, x = prepared(mixer, 16, 8)
    small = Quantizer(model, context, precision=precision).convert()
    path = save(small, tmp_path / f"small.{precision}.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert deployed(small) == (f"model.{precision}.onnx", path.stat().st_size)
    assert path.stat().st_size < share * save(small, tmp_path / "m.onnx").stat().st_size
    assert 0 < error(answers(path, x), net(x)) < most and small.int8 is None


def test_fp16_needs_no_data_and_a_gpu_computes_in_it():
    assert run("quantize", trained(), precision="fp16").steps[0].expected_drop is None
    net, model, context, x = prepared(mixer, 16, 8)
    context = replace(context, bench=Bench(Target(device="cuda")))
    file = deployed_file(Quantizer(model, context, precision="fp16", exclude=["0"]).convert())
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(file), True, True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    convolutions = [types[node.output[0]] for node in graph.node if node.op_type == "Conv"]
    assert convolutions == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
    assert error(answers(file, x), net(x)) < 5e-3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("with_data", [True, False])
def test_fp16_keeps_in_float_what_leaves_its_range(with_data, device):
    """Two inputs in large units have tiny weights. A dead channel's are harmless."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32)).requires_grad_(False)
    units = torch.tensor([1e8] * 2 + [1.0] * 14)
    net[0].weight /= units
    net[2].weight[:, 0] *= 1e-12
    x = torch.randn(40, 16) * units
    model = secateur.capture(net, x[:2])
    context = context_for(model, secateur.load_dataset({"x": x}))
    context = replace(
        context, bench=Bench(Target(device=device)), feed=context.feed if with_data else None
    )
    small = Quantizer(model, context, precision="fp16").convert()
    assert [*small.quantization.tensors] == ["2.weight"] and not small.quantization.half_arithmetic
    assert error(answers(deployed_file(small), x), net(x)) < 1e-3


def test_a_gpu_does_not_compute_in_fp16_what_would_overflow_there():
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32)).requires_grad_(False)
    net[0].weight *= 1e3
    x = 1e3 * torch.randn(40, 16)
    context = context_for(model := secateur.capture(net, x[:2]), secateur.load_dataset({"x": x}))
    context = replace(context, bench=Bench(Target(device="cuda")))
    form = Quantizer(model, context, precision="fp16").convert().quantization
    assert len(form.tensors) == 2 and not form.half_arithmetic


def test_int4_takes_in_embedding_tables():
    small = Quantizer(
        trained_bert(), context_for(trained_bert(), text_data()), 32, "int4"
    ).convert()
    stored = onnx.load_from_string(file := deployed_file(small)).graph.initializer
    assert [30, 1, 32] in [t.dims for t in stored if t.data_type == onnx.TensorProto.INT4]
    inputs = tensors(sentences(8, 9)[0])
    assert error(answers(file, *inputs.values()), trained_bert()(inputs).logits) < 0.1


def test_training_with_simulated_rounding_beats_calibration_and_leaves_the_float_weights():
    options = {"precision": "int4", "images": 1, "tolerance": None}
    plain = run("quantize", trained(), colours(), **options).model
    result = run(
        "quantize", trained(), colours(), **options, during={"epochs": 3, "augment": False}
    )
    x = next(context_for(trained(), colours()).data.report.batches(50)).main_input
    before, after = (
        error(answers(deployed_file(m), x), trained()(x)) for m in (plain, result.model)
    )
    assert after < 0.8 * before and result.steps[0].training.iterations > 0
    assert torch.equal(result.model(x), trained()(x))


def test_a_size_is_met_with_the_most_bits_that_fit():
    net, model, context, x = prepared(mixer, 16, 8)
    target, whole = Target(), file_size(model)

    def plans(share):
        return size_plans(model, size_limit(model, share, 1000), target.precisions, target)

    assert [plans(share)[0].precision for share in (0.6, 0.3, 0.2)] == ["fp16", "int8", "int4"]
    assert plans(0.2)[0].params == 1 and 0.4 < plans(0.08)[0].params < 0.55
    spared = (spare_within(model, context, int(share * whole)) for share in (0.17, 0.23))
    tight, roomy = (Quantizer(model, context, precision="int4").convert(each) for each in spared)
    assert file_size(tight) <= 0.17 * whole < file_size(roomy) <= 0.23 * whole
    errors = [error(answers(deployed_file(each), x), net(x)) for each in (roomy, tight)]
    assert errors[0] < 0.8 * errors[1]
    with pytest.raises(BudgetError, match=r"has 0\.0\d+ MB in int4"):
        size_plans(model, 100, target.precisions, target)


def test_a_model_in_half_precision_is_saved_in_float32(tmp_path):
    half, x = deepcopy(trained()).half(), trained().example()
    assert error(answers(half.save(tmp_path / "m.onnx"), x), trained()(x)) < 5e-3
    assert half.tensor("head.weight").dtype == torch.float16
