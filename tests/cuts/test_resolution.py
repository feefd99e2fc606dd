import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import secateur
from secateur.cost.macs import count_macs, count_params
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import lower_resolution, may_crop, smaller_sizes
from secateur.runtimes.onnx_export import translate_onnx
from tests.cuts.nets import ResNet, UNet, ViT, built, conv, images, resize


def smaller_positions(positions, old, new):
    grid = positions[:, 1:].mT.unflatten(2, (old, old))
    return nn.Parameter(
        torch.cat([positions[:, :1], resize(grid, new, "bicubic").flatten(2).mT], 1)
    )


def test_a_classifier_sees_a_resized_crop():
    net, model = built(ResNet, 3, 32, 32)
    small, x = lower_resolution(model, (20, 20), (24, 24)), images(3, 32, 32)
    assert_close(small(x), net(resize(x[..., 4:28, 4:28], 20)))
    assert count_macs(small) == count_macs(secateur.capture(net, torch.zeros(2, 3, 20, 20)))
    assert may_crop(model) and small.card == model.card
    assert translate_onnx(small)


def test_a_mask_is_resized_back_and_never_cropped():
    net, model = built(UNet, 3, 24, 32)
    small, x = lower_resolution(model, (18, 24)), images(3, 24, 32)
    assert_close(small(x), resize(net(resize(x, (18, 24))), (24, 32)))
    assert not may_crop(model) and translate_onnx(small)
    for size in smaller_sizes(model):
        assert lower_resolution(model, size)(x).shape == net(x).shape


def test_a_linear_on_a_flattened_map_takes_over_the_resize():
    net, model = built(
        lambda: nn.Sequential(conv(3, 4, 2), nn.Flatten(), nn.Linear(256, 5)), 3, 16, 16
    )
    small, x = lower_resolution(model, (12, 12)), images(3, 16, 16)
    assert_close(small(x), net[1:](resize(net[0](resize(x, 12)), 8)))
    assert count_params(model) - count_params(small) == 5 * 4 * (64 - 36)


@pytest.mark.parametrize("fused", [True, False])
def test_position_embeddings_are_interpolated(fused):
    net, model = built(lambda: ViT(fused=fused), 3, 24, 24)
    assert smaller_sizes(model) == [(20, 20), (16, 16), (12, 12), (8, 8)]
    small, x = lower_resolution(model, (16, 16)), images(3, 24, 24)
    net.positions = smaller_positions(net.positions, 6, 4)
    assert_close(small(x), net(resize(x, 16)))
    assert model.tensor("positions").shape == (1, 37, 16) and translate_onnx(small)


def test_a_value_for_each_patch_is_resized_back():
    net, model = built(lambda: ViT("all"), 3, 24, 24)
    small, x = lower_resolution(model, (16, 16)), images(3, 24, 24)
    net.positions = smaller_positions(net.positions, 6, 4)
    tokens = net(resize(x, 16))
    patches = resize(tokens[:, 1:].mT.unflatten(2, (4, 4)), 6).flatten(2).mT
    assert_close(small(x), torch.cat([tokens[:, :1], patches], 1))


def test_sizes_that_are_folded_into_the_batch_follow():
    def make():
        net = torchvision.models.VisionTransformer(24, 4, 2, 2, 16, 32, num_classes=4)
        nn.init.normal_(net.heads.head.weight)
        return net

    net, model = built(make, 3, 24, 24)
    small, x = lower_resolution(model, (16, 16)), images(3, 24, 24)
    net.image_size = 16
    net.encoder.pos_embedding = smaller_positions(net.encoder.pos_embedding, 6, 4)
    assert_close(small(x), net(resize(x, 16)))


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (lambda: nn.Linear(8, 4), (8,), "takes no image"),
        (lambda: nn.Sequential(conv(3, 4), nn.LayerNorm([4, 8, 8])), (3, 8, 8), "one size only"),
        (lambda: nn.Sequential(conv(3, 4), nn.Flatten()), (3, 8, 8), "cannot be resized back"),
    ],
)
def test_a_model_that_cannot_follow_says_why(make, shape, reason):
    with pytest.raises(InapplicableError, match=reason):
        smaller_sizes(built(make, *shape)[1])
