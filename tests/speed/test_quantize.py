from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import secateur
from secateur.data.feed import Feed
from secateur.pipeline import execute
from secateur.runtimes.export import deliver
from secateur.spec.errors import ExportError, InvalidRequestError
from secateur.spec.events import Snapshot
from secateur.spec.jobs import Job
from tests.speed.clock import charge_by_size, onnx_size
from tests.speed.rig import Net, captured, run, trained
from tests.train.lab import colours, regions, segmenter


def int8_weights(file):
    tensors = onnx.load_from_string(file).graph.initializer
    return [t for t in tensors if t.data_type == onnx.TensorProto.INT8 and len(t.dims) > 1]


def test_after_describes_the_int8_file_and_the_model_stays_float(tmp_path):
    result = run("quantize", trained(), colours())
    path = deliver(result.model, tmp_path).files["model.int8.onnx"]
    onnx.checker.check_model(path, full_check=True)
    batch = next(Feed(colours(), trained().card).report.batches(50))
    images, labels = batch.main_input, batch.labels
    logits = torch.tensor(
        onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})[0]
    )
    assert result.after.loss == pytest.approx(
        nn.functional.cross_entropy(logits, labels).item(), 1e-4
    )
    assert result.after.loss != result.before.loss and result.after.agreement > 0.95
    assert torch.equal(result.model(images), trained()(images))
    step = result.steps[0]
    assert step.int8_layers == len(int8_weights(path.read_bytes())) == 5
    assert step.int8_bytes == path.stat().st_size < step.float_bytes / 2


def test_the_runtime_fuses_every_layer_into_an_int8_kernel(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(run("quantize", trained(), colours()).model.int8, options)
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QGemm"], kinds["Conv"]) == (
        4,
        1,
        1,
        0,
    )


def test_the_file_is_what_is_timed(monkeypatch, tmp_path):
    charge_by_size(monkeypatch)
    result = run("quantize", trained(), colours())
    before = onnx_size(trained(), tmp_path / "model.onnx")
    after = onnx_size(result.model, tmp_path / "model.int8.onnx")
    assert after < before / 2
    assert result.before.latency_ms == pytest.approx(before, rel=0.01)
    assert result.after.latency_ms == pytest.approx(after, rel=0.01)


def with_a_huge_channel(activation):
    """The next layer ignores it, and it leaves no resolution for the others."""
    net = Net(32)
    net.load_state_dict(trained().state_dict())
    net.tail[2][2] = activation
    net.tail[2][1].bias.data[0], net.head.weight.data[:, 0] = 3e4, 0
    return captured(lambda: net, 3, 8, 8)


def test_a_huge_channel_is_evened_out(chip):
    result = run("quantize", with_a_huge_channel(nn.ReLU()), colours())
    assert result.after.agreement > 0.95 and not result.steps[0].float_layers


def test_the_layer_that_int8_ruins_is_left_in_float(chip):
    model = with_a_huge_channel(nn.GELU())  # which no scale can pass through
    model.tensor("head.weight").data[:, 0] = 1e-2  # the same for all classes, but not to be clipped
    ruined = run("quantize", model, colours(), tolerance=None)
    saved = run("quantize", model, colours())
    assert ruined.after.agreement < 0.6 < 0.95 < saved.after.agreement
    assert "tail.2.0" in saved.steps[0].float_layers and saved.steps[0].int8_layers >= 3
    assert any("stay in float" in note for note in saved.notes)


def test_excluded_layers_stay_float(chip):
    result = run("quantize", trained(), colours(), exclude=["stem", "head"])
    assert result.steps[0].float_layers == ("stem.0", "head")
    assert [tuple(t.dims) for t in int8_weights(result.model.int8)] == [(32, 32, 3, 3)] * 3


def test_attention_and_operators_that_need_torchs_exporter(chip):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.act = nn.Conv2d(3, 16, 4, 4), nn.PReLU(16)
            self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 4)

        def forward(self, x):
            q, k, v = self.mix(self.act(self.embed(x)).flatten(2).mT).chunk(3, -1)
            return {"logits": self.head(((q @ k.mT).softmax(-1) @ v).mean(1)), "tokens": v}

    model = captured(Mixer, 3, 8, 8)
    model.card = model.card.model_copy(update={"weights": "derived"})
    result = run("quantize", model, colours(), exclude=["head"])
    assert result.steps[0].int8_layers == len(int8_weights(result.model.int8)) == 2
    assert result.after.loss == pytest.approx(result.before.loss, rel=0.01)


def test_a_segmenter(chip):
    steps = [{"type": "train", "epochs": 3, "lr": 0.05}, {"type": "evaluate"}, {"type": "quantize"}]
    result = secateur.run(steps, model=segmenter(), dataset=regions())
    assert result.after.miou == pytest.approx(result.steps[1].miou, abs=0.02)


def test_the_file_outlives_a_restart_and_not_a_later_job(chip, tmp_path):
    def keep(event):
        if isinstance(event, Snapshot):
            event.save(tmp_path / "snapshot")

    inputs = {"model": trained(), "dataset": colours()}
    job = Job.parse({"steps": [{"type": "quantize"}]})
    first = execute(job, **inputs, on_event=keep)
    again = execute(job, **inputs, resume=tmp_path / "snapshot")
    assert again.model.int8 == first.model.int8 and again.after == first.after
    with pytest.raises(ExportError, match="no int8 form"):
        run("prune", first.model, budget={"macs": 0.5}).model.save(tmp_path / "stale.int8.onnx")


@pytest.mark.parametrize(
    ("steps", "target", "message"),
    [
        ([{"type": "quantize"}, {"type": "evaluate"}], {}, "must be the last step"),
        ([{"type": "quantize"}], {"runtime": "torch"}, "timed in onnxruntime"),
        ([{"type": "quantize"}], {"device": "cuda"}, 'runs no int8.*"precision": "fp16"'),
        ([{"type": "quantize"}], {"runtime": "openvino", "device": "cuda"}, '"device": "cpu"'),
        ([{"type": "quantize", "precision": "fp16", "during": {}}], {}, "leave `during` out"),
        ([{"type": "quantize", "exclude": ["*"]}], {}, "no convolution or linear left"),
        ([{"type": "train"}, {"type": "quantize", "exclude": ["haed"]}], {}, "1.*mean 'head'"),
    ],
)
def test_bad_requests_are_refused(steps, target, message):
    with pytest.raises(InvalidRequestError, match=message):
        secateur.run(steps, model=trained(), dataset=colours(), target=target)
