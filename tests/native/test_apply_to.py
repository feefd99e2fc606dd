"""A result, back in the class that it came from."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision.models.resnet import Bottleneck

import secateur
from secateur.prune.encoder import find_encoder
from secateur.prune.resolution import lower_resolution
from secateur.prune.tokens import merge_tokens, schedules
from secateur.spec.errors import ExportError, InvalidRequestError, MismatchError
from tests.native.kit import advised, pruned, run_without_secateur, without_blocks
from tests.native.nets import ConvNet, Transformer

IMAGES = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(1))


def captured(kind, *args, **kwargs):
    torch.manual_seed(0)
    net = kind(*args, **kwargs).eval()
    return net, secateur.capture(net, IMAGES)


@pytest.fixture(scope="module")
def convnet():
    return captured(ConvNet)


@pytest.fixture(scope="module")
def transformer():
    return captured(Transformer)


def applied(model, net, **fixed):
    before = deepcopy(net.state_dict())
    own = model.apply_to(net, **fixed)
    assert type(own) is type(net)
    assert_close(own(IMAGES, **fixed), model(IMAGES))
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert size(own) == size(model)
    return own


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_sizes_in_attributes_follow_a_cut_that_was_read_from_a_file(convnet, tmp_path):
    net, model = convnet
    own = applied(secateur.load_model(pruned(model).save(tmp_path / "model.safetensors")), net)
    branches = own.blocks[2]
    assert branches.sizes == (branches.left.in_channels, branches.right.in_channels) != (10, 14)
    assert own.flat == own.head.in_features < 64 == net.flat
    assert own.blocks[0].norm.num_features == own.stem[0].out_channels < 16


def test_heads_are_counted_again_and_a_number_that_is_equal_by_chance_stays(transformer):
    net, model = transformer
    own = applied(pruned(model, 0.3), net)
    attentions = [layer.attention for layer in own.layers]
    assert all(3 * each.h * 6 == 3 * each.inner == len(each.qkv.weight) for each in attentions)
    assert min(each.h for each in attentions) < 4
    assert own.feature_dim == own.features(IMAGES).shape[1] < 24 == own.top_k


def test_the_copy_keeps_hooks_frozen_layers_and_precision_and_trains_alone(convnet):
    net, model, seen = deepcopy(convnet[0]).double(), pruned(convnet[1]), []
    net.blocks.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    net.stem.requires_grad_(False)
    own, before = model.apply_to(nn.DataParallel(net)), model(IMAGES)
    seen.clear()
    own.train()(IMAGES.double()).square().mean().backward()
    torch.optim.SGD(own.parameters(), lr=0.1).step()
    assert seen == [own.flat // 4]
    assert all((p.grad is None) == name.startswith("stem") for name, p in own.named_parameters())
    assert_close(model(IMAGES), before)


def test_a_mask_becomes_zeros_in_the_same_layout(convnet):
    net, model = convnet
    masked = secateur.run([{"type": "mask", "sparsity": 0.5}], model=model).model
    own = applied(masked, net)
    assert own.state_dict().keys() == net.state_dict().keys()
    assert all(not own.get_parameter(key)[~mask].any() for key, mask in masked.masks.items())


@pytest.mark.parametrize("method", ["svd", "tucker", "cp"])
def test_a_decomposed_layer_becomes_a_sequence_that_keeps_its_hooks(convnet, method):
    net, seen = deepcopy(convnet[0]), []
    net.blocks[0].conv.register_forward_hook(lambda _, x, y: seen.append((x[0].shape, y.shape)))
    step = {"type": "decompose", "method": method, "budget": {"macs": 0.9}}
    model = secateur.run([step | {"include": ["blocks.0"]}], model=convnet[1]).model
    own = applied(model, net)
    assert {type(layer) for layer in own.blocks[0].conv} == {nn.Conv2d}
    assert seen[-1] == ((5, 16, 16, 16),) * 2


def test_a_computed_weight_becomes_a_plain_one():
    torch.manual_seed(0)
    net = ConvNet().eval()
    parametrizations.weight_norm(net.blocks[0].conv)
    prune.l1_unstructured(net.blocks[1].conv, "weight", 0.5)
    model = pruned(secateur.capture(net, IMAGES))
    own = model.apply_to(net)
    assert_close(own(IMAGES), model(IMAGES))
    assert size(own) == size(model)


def test_dropped_blocks_and_a_lower_resolution_unpickle_without_secateur(
    convnet, transformer, tmp_path
):
    shallow = pruned(without_blocks(convnet[1], "blocks.1"), 0.7)
    sparse = without_blocks(transformer[1], "layers.0.attention", "layers.1.mlp")
    cases = [
        (lower_resolution(shallow, (8, 8), crop=(12, 14)), convnet[0]),
        (lower_resolution(pruned(sparse), (12, 12)), transformer[0]),
    ]
    saved = [(applied(model, net), model(IMAGES)) for model, net in cases]
    assert type(saved[0][0].blocks[1]) is nn.Identity
    torch.save((IMAGES, saved), tmp_path / "saved.pt")
    code = """
import torch
images, saved = torch.load("saved.pt", weights_only=False)
for own, expected in saved:
    torch.testing.assert_close(own(images), expected)
    own.train()(images).sum().backward()
    assert all(parameter.grad is not None for parameter in own.parameters())
"""
    run_without_secateur(code, tmp_path)


def test_a_block_with_a_projection_leaves_zeros_of_its_shape():
    shortcut = nn.Conv2d(8, 32, 1, stride=2)
    parts = nn.Conv2d(3, 8, 1), Bottleneck(8, 8, 2, shortcut), nn.Conv2d(32, 2, 1)
    net, model = captured(nn.Sequential, *parts)
    own = applied(pruned(without_blocks(model, "1."), 0.6), net)
    assert own(torch.zeros(1, 3, 21, 9)).shape == (1, 2, 11, 5)


def test_a_head_for_training_is_narrowed_and_named():
    net, model = captured(ConvNet, auxiliary=True)
    with pytest.warns(UserWarning, match="'auxiliary' had no part"):
        own = pruned(model).apply_to(net)
    assert own.auxiliary.in_channels < 16
    assert own.train()(IMAGES)[1].shape == (5, 5, 16, 16)


def test_an_argument_that_is_no_tensor_is_given_by_name(transformer):
    net = transformer[0]
    model = secateur.capture(net, {"images": IMAGES, "temperature": 3.0})
    applied(model, net, temperature=3.0)
    with pytest.raises(ExportError, match="outputs are off"):
        model.apply_to(net)


def test_a_forward_that_cannot_take_the_cut_is_named_with_an_option_that_works():
    net, model = captured(ConvNet, sizes=None)
    with pytest.raises(ExportError, match=r"the forward of blocks.2 \(Branches\)") as error:
        pruned(model, 0.7).apply_to(net)
    applied(pruned(model, 0.7, exclude=advised(error)), net)


def test_the_advice_for_torchs_own_attention_works():
    layer = nn.TransformerEncoderLayer(16, 4, 64, batch_first=True)
    parts = nn.Flatten(1, 2), nn.Linear(16, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 2)
    net, model = captured(nn.Sequential, *parts)
    with pytest.raises(ExportError, match=r"self_attn \(MultiheadAttention\)") as error:
        pruned(model, 0.7).apply_to(net)
    applied(pruned(model, 0.7, exclude=advised(error)), net)


def test_merged_tokens_are_refused(transformer):
    net, model = transformer
    encoder = find_encoder(model)
    with pytest.raises(ExportError, match="leave out the step `merge_tokens`"):
        merge_tokens(model, encoder, schedules(encoder)[-1]).apply_to(net)


def test_another_module_is_refused(convnet, transformer):
    with pytest.raises(MismatchError, match=r"Transformer has no place for 'stem\.0\.weight'"):
        convnet[1].apply_to(transformer[0])
    with pytest.raises(MismatchError, match="Linear does not run on the model's inputs"):
        convnet[1].apply_to(nn.Linear(3, 3))
    with pytest.raises(InvalidRequestError, match="an instance of your own"):
        convnet[1].apply_to(ConvNet)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.blocks.register_forward_hook(print),
        lambda model: model.get_submodule("blocks.0").register_forward_pre_hook(print),
        lambda model: model.stem.register_full_backward_hook(print),
        lambda model: model.stem(IMAGES),
        lambda model: setattr(model, "pool", nn.AdaptiveMaxPool2d(2)),
        lambda model: setattr(model, "blocks", nn.Identity()),
        lambda model: model.stem.add_module("1", nn.GELU()),
        lambda model: model.set_submodule("blocks.0", nn.Identity()),
    ],
)
def test_an_edit_that_the_graph_would_ignore_points_to_apply_to(convnet, edit):
    with pytest.raises(InvalidRequestError, match="apply_to"):
        edit(convnet[1])


def test_a_layer_of_a_result_can_still_be_hooked_and_exchanged(convnet):
    model, seen = deepcopy(convnet[1]), []
    with pytest.raises(AttributeError, match="apply_to"):
        model.pool  # noqa: B018
    model.head = nn.Linear(64, 2)
    model.head.register_forward_hook(lambda *_: seen.append(1))
    assert model(IMAGES).shape == (5, 2) and seen
    assert nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
