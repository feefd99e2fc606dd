"""The files that a model is delivered in."""

import json
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from secateur import capture, load_model
from secateur.model.module import Model
from secateur.model.origin import narrow
from secateur.runtimes import export
from secateur.spec.errors import ExportError, InvalidRequestError
from tests.model.nets import Net, assert_same, convnet, inputs, transformer, two_headed


@pytest.fixture(scope="module")
def delivered(tmp_path_factory):
    model = capture(two_headed(), inputs(), mean=[0.5], std=[0.25], classes=list("abcde"))
    model.masks = {"head.weight": model.tensor("head.weight") > 0}
    return model, export.deliver(model, tmp_path_factory.mktemp("delivery"))


def run_onnx(path, batch):
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {"input": inputs(batch).numpy()})
    return {
        o.name: torch.from_numpy(r) for o, r in zip(session.get_outputs(), results, strict=True)
    }


def test_all_four_files_and_nothing_else(delivered):
    _, delivery = delivered
    names = {"model.safetensors", "model.pt2", "model.onnx", "masked.pt"}
    assert (set(delivery.files), delivery.notes) == (names, ())
    assert {path.name for path in delivery.files["model.pt2"].parent.iterdir()} == names
    assert len({path.stat().st_mode for path in delivery.files.values()}) == 1


def test_our_file_keeps_everything(delivered):
    model, delivery = delivered
    loaded = load_model(delivery.files["model.safetensors"])
    assert (loaded.graph, loaded.card) == (model.graph, model.card)
    torch.testing.assert_close(loaded.masks, model.masks)
    assert loaded.tensor("layers.weight") is loaded.tensor("again.weight")
    assert_same(loaded, two_headed())
    plain = load_file(delivery.files["model.safetensors"])
    assert torch.equal(plain["head.bias"], two_headed().head.bias)


def test_the_program_runs_without_secateur(delivered, tmp_path):
    torch.save([(inputs(n), two_headed()(inputs(n))) for n in (1, 17)], tmp_path / "cases.pt")
    script = """
import sys
sys.modules["secateur"] = None
import torch
module = torch.export.load(sys.argv[1]).module()
for inputs, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(module(inputs), expected)
"""
    arguments = [delivered[1].files["model.pt2"], tmp_path / "cases.pt"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_program_carries_its_card_and_no_data(delivered):
    model, delivery = delivered
    assert load_model(delivery.files["model.pt2"]).card == model.card
    (example,), _ = torch.export.load(delivery.files["model.pt2"]).example_inputs
    assert not example.any()
    assert example.untyped_storage().nbytes() == 2 * 3 * 8 * 8 * 4


@pytest.mark.parametrize("batch", [1, 17])
def test_onnx_has_a_free_batch_and_named_outputs(delivered, batch):
    path = delivered[1].files["model.onnx"]
    expected = two_headed()(inputs(batch))
    torch.testing.assert_close(run_onnx(path, batch), expected, rtol=1e-4, atol=1e-4)
    stored = onnx.load(path)
    assert stored.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert json.loads(stored.metadata_props[0].value)["mean"] == [0.5] * 3


def test_attention_in_onnx(tmp_path):
    path = capture(transformer(), inputs()).save(tmp_path / "a.onnx")
    expected = {"output": transformer()(inputs(17))}
    torch.testing.assert_close(run_onnx(path, 17), expected, rtol=1e-4, atol=1e-4)


def test_what_onnx_cannot_express_is_left_out_with_a_note(tmp_path):
    model = capture(Net(lambda net, x: x.flatten(1).abs().add(1).digamma()), inputs())
    delivery = export.deliver(model, tmp_path)
    assert set(delivery.files) == {"model.safetensors", "model.pt2", "masked.pt"}
    assert "digamma" in delivery.notes[0]
    assert not (tmp_path / "model.onnx").exists()


def cut(model, selections):
    tensors = {name: narrow(t, selections.get(name, {})) for name, t in model.tensors().items()}
    return Model(model.graph, tensors, model.card, origin=model.origin.narrowed(selections))


def narrowed_pair(norm):
    def build():
        layers = nn.Sequential(nn.Conv2d(3, 4, 3), norm(), nn.Sigmoid(), nn.Conv2d(4, 2, 3))
        return Net(lambda net, x: net.body(x), body=layers, aux=nn.Linear(2, 2))

    model = capture(build(), inputs())
    keep = torch.tensor([True, False, True, True])
    rows = [name for name, t in model.tensors().items() if t.shape[:1] == (4,)]
    return build(), cut(model, {name: {0: keep} for name in rows} | {"body.3.weight": {1: keep}})


def test_masked_weights_load_into_the_original_class(tmp_path):
    original, model = narrowed_pair(lambda: nn.BatchNorm2d(4))
    stored = load_model(model.save(tmp_path / "model.safetensors"))
    original.load_state_dict(torch.load(stored.save(tmp_path / "masked.pt")), strict=True)
    assert not original.body[0].weight[1].any()
    assert_same(original, model)


def test_masked_weights_are_refused_where_they_are_not_exact(tmp_path):
    _, model = narrowed_pair(lambda: nn.GroupNorm(1, 4))
    with pytest.raises(ExportError, match=r"masked\.pt.*cannot express"):
        model.save(tmp_path / "masked.pt")
    assert not list(tmp_path.iterdir())


def test_a_file_that_computes_something_else_replaces_nothing(tmp_path, monkeypatch):
    (tmp_path / "model.pt2").write_bytes(b"earlier")
    other = export.export_program(capture(convnet(seed=1), inputs()))
    monkeypatch.setattr(export, "export_program", lambda model: other)
    with pytest.raises(ExportError, match="off by"):
        capture(convnet(), inputs()).save(tmp_path / "model.pt2")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_a_model_in_training_is_saved_for_inference_and_left_alone(tmp_path):
    model = capture(convnet(), inputs()).train().to(memory_format=torch.channels_last)
    assert_same(load_model(model.save(tmp_path / "new/folder/model.pt2")), convnet())
    assert model.training
    torch.testing.assert_close(model.state_dict(), convnet().state_dict())


@pytest.mark.parametrize("name", ["graph", "class", "conv-1", "a b"])
def test_awkward_layer_names(tmp_path, name):
    net = Net(lambda net, x: getattr(net, name)(x), **{name: nn.Conv2d(3, 2, 1)})
    assert len(export.deliver(capture(net, inputs()), tmp_path).files) == 4
    assert_same(torch.export.load(tmp_path / "model.pt2").module(), net)


def test_unknown_suffix_and_unwritable_path(tmp_path):
    model = capture(convnet(), inputs())
    with pytest.raises(InvalidRequestError, match=r"\.safetensors.*\.pt2.*\.onnx"):
        model.save(tmp_path / "model.bin")
    (tmp_path / "file").touch()
    with pytest.raises(ExportError, match="was not written"):
        model.save(tmp_path / "file/model.safetensors")
