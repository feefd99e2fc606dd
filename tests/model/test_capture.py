"""`capture`, and the options that it shares with `load_model`."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secateur import capture, load_model
from secateur.spec.classes import find_classes, imagenet
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from tests.model.nets import Net, assert_same, convnet, inputs, randomised

LETTERS = list("abcdefghij")
IMAGENETTE = {"n01440764": 0, "English springer": 217, "chain_saw": 491, "Parachute": 701}


def test_capture_changes_nothing():
    net, example = convnet().double().train(), inputs().double()
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    model = capture(net, example)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(model, convnet())
    model.tensor("classifier.bias").data.zero_()
    assert net.training
    torch.testing.assert_close(net.state_dict(), before)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.head(x.view(len(x), 3, -1).mean(2)),
        lambda net, x: net.head(x.view(int(x.size(0)), -1)[:, :3]),
        lambda net, x: net.head(F.adaptive_avg_pool2d(x, 1).squeeze()).reshape(-1, 2),
        lambda net, x: net.head(F.dropout(x.mean((2, 3)), 0.5, net.training, inplace=True)),
    ],
)
def test_forwards_as_people_write_them(forward):
    net = Net(forward, head=nn.Linear(3, 2))
    assert_same(capture(net, inputs(1)), net)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_model_that_names_a_memory_format_goes_through_torch_save(form, tmp_path):
    net = Net(lambda net, x: x.transpose(2, 3).clone(memory_format=form).contiguous() + 1)
    torch.save(capture(net, inputs()), tmp_path / "model.pt")
    assert_same(torch.load(tmp_path / "model.pt", weights_only=False), net)


def test_squeeze_spares_a_batch_of_one():
    model = capture(Net(lambda net, x: F.adaptive_avg_pool2d(x, 1).squeeze()), inputs())
    assert model(inputs(1)).shape == (1, 3)


@pytest.mark.parametrize(
    "forward", [lambda net, x: x + 1 if x.shape[0] < 3 else x - 1, lambda net, x: x.view(2, 192)]
)
def test_a_forward_that_depends_on_the_batch_size_is_refused(forward):
    with pytest.raises(InvalidModelError, match="not the module"):
        capture(Net(forward), inputs(2))


def test_unknown_normalisation_is_noted_until_it_is_given(tmp_path):
    path = capture(convnet(), inputs()).save(tmp_path / "model.safetensors")
    assert "No `mean`" in load_model(path).card.notes[0]
    card = load_model(path, mean=[0.5]).card
    assert (card.mean, card.std, card.notes) == ((0.5,) * 3, (1.0,) * 3, ())


def test_a_module_that_cannot_be_copied():
    with pytest.raises(InvalidModelError, match=r"cannot be copied.*lock"):
        capture(Net(lambda net, x: x + 1, lock=threading.Lock()), inputs())


def test_a_training_head_is_reported():
    net = Net(lambda net, x: net.aux(x) if net.training else x + 1, aux=nn.Conv2d(3, 1, 1))
    assert "'aux'" in capture(net, inputs()).card.notes[0]


@pytest.mark.parametrize(
    ("net", "size", "task", "width"),
    [
        (nn.Linear(4, 3), (4,), "classification", 3),
        (nn.Conv2d(1, 6, 1), (1, 4, 4), "segmentation", 6),
        (nn.Conv1d(2, 3, 1), (2, 9), None, None),
    ],
)
def test_the_task_comes_from_the_output(net, size, task, width):
    card = capture(net, inputs(1, size)).card
    assert (card.input_size, card.task, card.num_classes) == (size, task, width)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clases": LETTERS}, "did you mean 'classes'"),
        ({"architecture": "convnet"}, "option of load_model"),
        ({"classes": LETTERS[:9]}, "9 names for 10 outputs"),
        ({"class_offset": 10}, "leaves none"),
        ({"num_classes": 5}, "has 10 class outputs"),
        ({"mean": [0.5, 0.5]}, "2 values for 3"),
        ({"std": [0]}, "greater than 0"),
        ({"mean": [float("nan")]}, "finite"),
        ({"input_size": [3, 9, 9]}, r"made for \[3, 8, 8\]"),
        ({"keep_classes": ["a"]}, "no names"),
        ({"keep_classes": ["a", "a"], "classes": LETTERS}, "twice"),
        ({"keep_classes": ["a", "A"], "classes": LETTERS}, "twice"),
        ({"keep_classes": ["z"], "classes": LETTERS}, "no class 'z'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        capture(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), inputs(), **options)


@pytest.mark.parametrize(
    "example", [None, torch.ones(3), torch.ones(0, 3), torch.ones(2, 3).long()]
)
def test_bad_examples(example):
    with pytest.raises(InvalidRequestError, match=r"^example"):
        capture(nn.Linear(3, 3), example)


HEADS = {
    "linear": (convnet, True),
    "conv, norm and pool": (
        lambda: randomised(
            nn.Sequential(
                nn.Conv2d(3, 10, 1),
                nn.Conv2d(10, 10, 1),
                nn.BatchNorm2d(10),
                nn.AdaptiveAvgPool2d(1),
                Net(lambda net, x: x.view(-1, 10)),
            )
        ),
        True,
    ),
    "two summed, transposed": (
        lambda: Net(
            lambda net, x: net.a(x) + F.interpolate(net.b(x), scale_factor=2),
            a=nn.ConvTranspose2d(3, 10, 2, 2),
            b=nn.Conv2d(3, 10, 1),
        ),
        True,
    ),
    "softmax": (lambda: nn.Sequential(convnet(), nn.Softmax(1)), False),
    "no layer": (lambda: Net(lambda net, x: x.flatten(1)[:, :10]), False),
}


@pytest.mark.parametrize("head", HEADS)
def test_keep_classes_in_the_order_given(tmp_path, head):
    build, smaller = HEADS[head]
    net = build()
    model = capture(net, inputs(), classes=LETTERS[1:], class_offset=1, keep_classes=list("jbd"))
    model = load_model(model.save(tmp_path / "model.safetensors"))
    assert_same(model, lambda x: net(x)[:, [9, 1, 3]])
    assert (model.card.classes, model.card.num_classes) == (("j", "b", "d"), 3)
    assert model.card.class_offset == 0
    sizes = [sum(p.numel() for p in each.parameters()) for each in (model, net)]
    assert (sizes[0] < sizes[1]) == smaller


def test_imagenet_classes_by_id_or_english_name():
    net = randomised(nn.Sequential(nn.Flatten(), nn.Linear(192, 1000)))
    model = capture(net, inputs(), keep_classes=list(IMAGENETTE))
    assert_same(model, lambda x: net(x)[:, list(IMAGENETTE.values())])
    assert find_classes(["n03888257"], model.card.classes) == {"n03888257": [3]}
    with pytest.raises(InvalidRequestError, match="'crane' may mean"):
        capture(net, inputs(), keep_classes=["crane"])


def test_imagenet_is_known_in_torchvisions_spelling():
    from torchvision.models import ResNet18_Weights

    names = ["background", *ResNet18_Weights.DEFAULT.meta["categories"]]
    assert list(find_classes(imagenet(), names).values()) == [[n] for n in range(1, 1001)]


def test_a_hugging_face_classifier(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        id2label={0: "cat", 1: "dog", 2: "eel"},
    )
    net = randomised(ViTForImageClassification(config))
    model = capture(net, inputs(1), keep_classes=["eel", "cat"])
    assert model.card.classes == ("eel", "cat")
    assert_same(lambda x: model(x).logits, lambda x: net(x).logits[:, [2, 0]])

    dynamic = ({0: torch.export.Dim.AUTO},)
    torch.export.save(
        torch.export.export(net, (inputs(),), dynamic_shapes=dynamic), tmp_path / "m.pt2"
    )
    assert_same(load_model(tmp_path / "m.pt2").logits, lambda x: net(x).logits)
