"""Checkpoints as people save them."""

import argparse
import gzip
import pickle
import sys
import types
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from secateur import load_model
from secateur.architectures import catalog
from secateur.formats.checkpoints import open_old_checkpoint, open_zip_checkpoint
from secateur.formats.weights import fill
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import ModelOptions
from tests.model.nets import CONVNET, SIZE, assert_same, convnet, inputs

NET = convnet()
STATE = NET.state_dict()


def prefixed(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.fixture
def load(tmp_path):
    def load(content, *, zipped=True, protocol=2, **options):
        path = tmp_path / "weights"
        torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        return load_model(path, **CONVNET | options)

    return load


def notes(model):
    return " ".join(model.card.notes)


def trained_optimiser():
    net = convnet()
    optimiser = torch.optim.Adam(net.parameters())
    net(inputs()).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


LAYOUTS = {
    "bare": STATE,
    "state_dict": {"epoch": 3, "state_dict": STATE},
    "model": {"model": STATE, "optimizer": trained_optimiser()},
    "net": {"net": STATE, "acc": torch.tensor(0.9)},
    "nested": {"run": [{"best": {"anything": STATE}}]},
    "tuple": (STATE, 12),
    "lightning": {
        "pytorch-lightning_version": "2.4.0",
        "state_dict": prefixed("model.") | {"criterion.weight": torch.ones(10)},
        "optimizer_states": [trained_optimiser()],
        "callbacks": {torch.optim.SGD: {"best": torch.tensor(1.0)}, ("a", 1): {1, 2}},
    },
    "parameters": NET.state_dict(keep_vars=True),
    "no counters": {key: t for key, t in STATE.items() if "num_batches" not in key},
    "inner wrapper": {key.replace("features.", "features.module."): t for key, t in STATE.items()},
    "channels last": convnet().to(memory_format=torch.channels_last).state_dict(),
    "module": NET,
    "wrapped module": {"model": nn.DataParallel(NET), "state_dict": STATE},
}


@pytest.mark.parametrize("opener", [open_zip_checkpoint, open_old_checkpoint])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_logits(tmp_path, layout, opener):
    """Up to the capture, which is the slow part and the same for all."""
    zipped = opener is open_zip_checkpoint
    torch.save(LAYOUTS[layout], path := tmp_path / "w", _use_new_zipfile_serialization=zipped)
    architecture, variant = catalog.find(CONVNET["architecture"]), catalog.Variant(SIZE, 10)
    with opener(path) as checkpoint:
        assert_same(fill(architecture, variant, checkpoint, ModelOptions())[0], NET)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_newer_pickle_protocols(load, protocol):
    assert_same(load({"model": NET, "tags": frozenset("ab")}, protocol=protocol), NET)


def test_safetensors_by_any_name(tmp_path):
    save_file(prefixed("module."), tmp_path / "weights.pth")
    assert_same(load_model(tmp_path / "weights.pth", **CONVNET), NET)


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_saved_on_cuda(load, monkeypatch, zipped):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert_same(load(STATE, zipped=zipped), NET)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(load, dtype):
    assert_same(load(convnet().to(dtype).state_dict()), convnet().to(dtype).float())


def test_views_of_one_flat_storage(load):
    net = convnet()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()), net.parameters())
    assert_same(load(net.state_dict()), NET)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.module.", "module._orig_mod.net.", "wrapper.features.", "0."]
)
def test_a_shared_prefix_is_stripped_and_reported(load, prefix):
    model = load(prefixed(prefix))
    assert_same(model, NET)
    assert repr(prefix) in notes(model)


def test_a_real_child_called_model_keeps_its_name(load):
    options = {"architecture": "mobilenet_v1", "input_size": (3, 32, 32), "num_classes": 4}
    source = load_model(**options)
    source.tensor("model.0.0.weight").data.neg_()
    model = load(prefixed("model.", source.state_dict()), **options)
    assert "Stripped the prefix 'model.'" in notes(model)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


@pytest.fixture
def missing_library(monkeypatch):
    """Classes that can be pickled now, and that cannot be imported by whoever reads them."""
    library = types.ModuleType("their_library")
    for base in (object, dict, list, nn.Sequential):
        setattr(
            library, base.__name__, type(base.__name__, (base,), {"__module__": library.__name__})
        )
    monkeypatch.setitem(sys.modules, library.__name__, library)
    return library


@pytest.mark.parametrize("zipped", [True, False])
def test_what_lies_beside_the_weights_is_ignored(tmp_path, missing_library, zipped):
    cycle = missing_library.object()
    cycle.parent = [cycle]
    content = missing_library.dict(
        args=argparse.Namespace(lr=0.1, weights=torch.ones(2)),
        best=np.float64(0.9),
        history=[np.arange(3), missing_library.list([1.0]), cycle, 2**80, b"bytes"],
        model=missing_library.Sequential(OrderedDict(NET.named_children())),
    )
    torch.save(content, tmp_path / "w", _use_new_zipfile_serialization=zipped)
    del sys.modules["their_library"]
    assert_same(load_model(tmp_path / "w", **CONVNET), NET)
    assert "their_library" not in sys.modules


def test_numpy_1_scalars(tmp_path):
    torch.save(
        {"best": np.float32(1), "net": STATE}, tmp_path / "w", _use_new_zipfile_serialization=False
    )
    saved = (tmp_path / "w").read_bytes()
    assert b"numpy._core" in saved
    (tmp_path / "w").write_bytes(saved.replace(b"numpy._core", b"numpy.core"))
    assert_same(load_model(tmp_path / "w", **CONVNET), NET)


EMA = convnet(seed=1)


@pytest.mark.parametrize(
    ("content", "raw", "ema"),
    [
        (
            {"model": STATE, "model_ema": prefixed("module.", EMA.state_dict())},
            "model",
            "model_ema",
        ),
        ({"state_dict": prefixed("net.") | prefixed("ema.", EMA.state_dict())}, "net", "ema"),
        (STATE | prefixed("ema.", EMA.state_dict()), "", "ema"),
    ],
)
def test_raw_and_ema_weights_need_a_key(load, content, raw, ema):
    with pytest.raises(InvalidModelError, match=f"{raw}'.*{ema}.*weights_key"):
        load(content)
    assert_same(load(content, weights_key=raw), NET)
    assert_same(load(content, weights_key=ema), EMA)
    with pytest.raises(InvalidModelError, match="no weights under the weights_key 'other'"):
        load(content, weights_key="other")


def test_surplus_outside_the_prefix_is_reported(load):
    assert "'criterion.weight'" in notes(load(LAYOUTS["lightning"]))


def test_a_deeper_nets_blocks_are_refused(load):
    with pytest.raises(InvalidModelError, match=r"no place \('features\.8\.weight'"):
        load(prefixed("module.", convnet(depth=3).state_dict()))


@pytest.mark.parametrize("key", ["features.4.weight", "features.1.running_var", "classifier.bias"])
def test_a_missing_or_misshapen_tensor_is_refused_by_name(load, key):
    with pytest.raises(InvalidModelError, match=f"lacks '{key}'"):
        load({name: tensor for name, tensor in STATE.items() if name != key})
    with pytest.raises(InvalidModelError, match=f"'{key}' has the shape"):
        load(STATE | {key: STATE[key][None]}, num_classes=10)


def test_the_head_is_as_wide_as_the_checkpoints(load):
    model = load(convnet(num_classes=7).state_dict())
    assert model.card.num_classes == 7
    assert_same(model, convnet(num_classes=7))
    with pytest.raises(InvalidModelError, match="num_classes"):
        load(convnet(num_classes=7).state_dict(), num_classes=10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STATE | {"classifier.bias": torch.full((10,), torch.nan)}, "'classifier.bias' holds NaN"),
        (STATE | {"classifier.bias": torch.ones(10, dtype=torch.int8)}, "not quantised"),
        ({"epoch": 3}, "holds no tensors"),
        ({"encoder.w": torch.ones(1)}, "none of its keys.*check `architecture`"),
    ],
)
def test_useless_contents_are_refused(load, content, message):
    with pytest.raises(InvalidModelError, match=message):
        load(content)


def test_weights_need_an_architecture(load):
    with pytest.raises(InvalidModelError, match=r"give its `architecture`.*capture"):
        load(STATE, architecture=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page.*direct"),
        (gzip.compress(b"weights", mtime=0), "unpack it"),
        (pickle.dumps({"a": 1}), "torch.save"),
        (b"\x08\x0a\x12\x07pytorch", "cut short"),
        (b'{"architectures": ["ViT"]}', "JSON"),
        (b"just some words, and no weights", "not a model file"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(InvalidModelError, match=rf"^model\.pth: .*{message}"):
        load_model(tmp_path / "model.pth", **CONVNET)


@pytest.mark.parametrize("kind", ["zip", "old", "safetensors"])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.999])
def test_a_file_cut_short(tmp_path, kind, share):
    path = tmp_path / "w"
    if kind == "safetensors":
        save_file(STATE, path)
    else:
        torch.save(STATE, path, _use_new_zipfile_serialization=kind == "zip")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InvalidModelError, match="cut short"):
        load_model(path, **CONVNET)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_torchscript(tmp_path):
    torch.jit.save(torch.jit.trace(NET, inputs()), tmp_path / "w")
    with pytest.raises(InvalidModelError, match=r"TorchScript.*state_dict\(\)"):
        load_model(tmp_path / "w", **CONVNET)


def test_a_zip_a_folder_and_a_wrong_path(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.zip", "w") as archive:
        archive.writestr("model.pth", b"")
    cases = [("w.zip", r"model\.pth.*unpack"), ("", "folder.*one model file"), ("no", "No such")]
    for name, message in cases:
        with pytest.raises(InvalidModelError, match=message):
            load_model(tmp_path / name, **CONVNET)


def test_a_file_and_pretrained_exclude_each_other(load):
    with pytest.raises(InvalidRequestError, match="not both"):
        load(STATE, pretrained=True)


def test_published_resnet_matches_torchs_own_reading(shared):
    path = shared / "checkpoints/resnet20-12fca82f.th"
    model = load_model(path, architecture="cifar_resnet20")
    saved = torch.load(path, weights_only=True, map_location="cpu")["state_dict"]
    for key, tensor in saved.items():
        assert torch.equal(model.state_dict()[key.removeprefix("module.")], tensor)
    assert (model.card.mean, model.card.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with pytest.raises(InvalidModelError, match=r"lacks 'layer1\.3\.conv1\.weight'"):
        load_model(path, architecture="cifar_resnet32")
