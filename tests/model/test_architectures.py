"""Architectures by name."""

import pytest
import timm
import torch
import torchvision

from secateur import capture, load_model
from secateur.architectures import catalog
from secateur.formats.checkpoints import open_zip_checkpoint
from secateur.formats.weights import fill
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import ModelOptions
from tests.model.nets import assert_same, inputs


def count(name, size, classes):
    module = catalog.find(name).build(catalog.Variant(size, classes))
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "size", "classes", "millions"),
    [
        ("cifar_resnet20", (3, 32, 32), 10, "0.27"),  # He et al., table 6
        ("cifar_resnet32", (3, 32, 32), 10, "0.46"),
        ("cifar_resnet44", (3, 32, 32), 10, "0.66"),
        ("cifar_resnet56", (3, 32, 32), 10, "0.85"),
        ("cifar_resnet110", (3, 32, 32), 10, "1.7"),
        ("mobilenet_v1", (3, 224, 224), 1000, "4.2"),  # Howard et al., table 4
        ("erfnet", (3, 512, 1024), 20, "2.06"),
    ],
)
def test_published_sizes(name, size, classes, millions):
    assert f"{count(name, size, classes) / 1e6:.{len(millions) - 2}f}" == millions


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ("", 3584 + 2 * 147_584 + 3 * 256 + (128 * 4 * 3 + 1) * 10),
        (":depth=1,width=2,norm=none,pooling=none", 56 + (2 * 32 * 28 + 1) * 10),
        (":depth=1,width=2,norm=layer,pooling=max", 56 + 4 * 32 * 28 + (2 * 16 * 14 + 1) * 10),
        (":depth=1, width=6, norm=group, activation=swish", 168 + 12 + (6 * 16 * 14 + 1) * 10),
    ],
)
def test_convnet_options(options, parameters):
    assert count(f"convnet{options}", (3, 32, 28), 10) == parameters


def test_no_file_gives_seeded_random_weights():
    options = {"architecture": "convnet:width=4", "input_size": (1, 12, 9), "num_classes": 3}
    torch.manual_seed(1)
    state, first = torch.get_rng_state(), load_model(**options)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(2)
    torch.testing.assert_close(load_model(**options).state_dict(), first.state_dict())
    assert (first.card.weights, first.card.mean, first.card.num_classes) == ("random", None, 3)


def test_erfnet_labels_every_pixel():
    model = load_model(architecture="erfnet", input_size=(3, 16, 24), num_classes=11)
    assert model.card.task == "segmentation"
    assert model(model.example(1)).shape == (1, 11, 16, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a model file"),
        ({"architecture": "cifar_resnet57"}, "did you mean 'cifar_resnet56'"),
        ({"architecture": "resnet18"}, "takes its prefix"),
        ({"architecture": "timm:resnet18x"}, "did you mean 'resnet18"),
        ({"architecture": "timm:resnet18.a9"}, "no weights"),
        ({"architecture": "timm:local-dir:folder"}, "timm has no model"),
        ({"architecture": "timm:hf-hub:timm/resnet18.a1_in1k"}, "timm has no model"),
        ({"architecture": "timm:resnet18.x/../y"}, "timm has no model"),
        ({"architecture": "torchvision:raft_small"}, "no classifier or segmenter"),
        ({"architecture": "torchvision:resnet18.V9"}, "no weights"),
        ({"architecture": "convnet:norm=bach"}, "norm: Input should be"),
        ({"architecture": "convnet:depth=6"}, "depth of at most 5"),
        ({"architecture": "convnet", "input_size": [784]}, "channels, height, width"),
        ({"architecture": "convnet", "pretrained": True}, "no published weights"),
        ({"architecture": "erfnet", "input_size": [3, 20, 16]}, "multiples of 8"),
    ],
)
def test_bad_names(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        load_model(**options)


def test_a_network_too_large_is_refused_before_it_is_filled(monkeypatch):
    monkeypatch.setattr(catalog, "MAX_TENSOR_BYTES", 10_000)
    with pytest.raises(InvalidModelError, match="limit of 10,000 bytes"):
        load_model(architecture="convnet")


def test_a_torchvision_checkpoint_with_its_metadata(tmp_path):
    net = torchvision.models.squeezenet1_1().eval()
    torch.save(net.state_dict(), tmp_path / "w")
    model = load_model(tmp_path / "w", architecture="torchvision:squeezenet1_1")
    assert_same(model, net, size=(3, 224, 224), batches=[1])
    card = model.card
    assert (card.input_size, card.crop, card.std) == ((3, 224, 224), 0.875, (0.229, 0.224, 0.225))
    assert card.classes[0] == "tench, Tinca tinca"


def test_published_torchvision_weights_under_a_new_head(monkeypatch):
    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    options = {"input_size": (3, 32, 32), "num_classes": 3, "pretrained": True}
    model = load_model(architecture="torchvision:squeezenet1_1.imagenet1k_v1", **options)
    assert torch.equal(model.tensor("features.0.weight"), state["features.0.weight"])
    assert (model.card.num_classes, model.card.classes) == (3, None)
    assert "head for 3 classes is new" in model.card.notes[0]


def test_a_segmenter_downloads_no_backbone_and_keeps_its_auxiliary_head(tmp_path, monkeypatch):
    monkeypatch.delattr(torchvision.models.WeightsEnum, "get_state_dict")
    name = "deeplabv3_mobilenet_v3_large"
    net = torchvision.models.get_model(name, weights_backbone=None, aux_loss=True, num_classes=4)
    torch.save(net.state_dict(), tmp_path / "w")
    with open_zip_checkpoint(tmp_path / "w") as checkpoint:
        stock = catalog.find(f"torchvision:{name}")
        module, _ = fill(stock, catalog.Variant((3, 64, 64), 21), checkpoint, ModelOptions())
    torch.testing.assert_close(module.state_dict(), net.state_dict())


def test_a_timm_checkpoint_at_another_size_and_width(tmp_path):
    net = timm.create_model("test_vit", img_size=32, in_chans=1, num_classes=7).eval()
    torch.save(net.state_dict(), tmp_path / "w")
    model = load_model(tmp_path / "w", architecture="timm:test_vit", input_size=(1, 32, 32))
    assert_same(model, net, size=(1, 32, 32))
    assert (model.card.num_classes, model.card.classes, model.card.mean) == (7, None, None)


def test_a_live_timm_model_brings_its_metadata():
    card = capture(timm.create_model("test_resnet"), inputs(1, (3, 32, 32))).card
    assert (card.mean, card.crop, len(card.classes)) == ((0.5,) * 3, 0.95, 1000)


def test_published_timm_weights():
    model = load_model(architecture="timm:resnet18.a1_in1k", pretrained=True)
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert_same(model, reference, size=(3, 224, 224), batches=[1])
    assert (model.card.weights, model.card.crop) == ("given", 0.95)
