import pytest
import torch
from torch import nn
from torch.testing import assert_close

import secateur
from secateur.context import Context
from secateur.cost.macs import count_params
from secateur.data.feed import Feed
from secateur.prune.blocks import block_losses, drop_blocks, find_blocks
from secateur.reconstruct.calibration import Calibration
from tests.cuts.nets import ResNet, UNet, ViT, built, images


def test_a_dropped_block_leaves_its_shortcut():
    net, model = built(ResNet, 3, 16, 16)
    blocks, x = find_blocks(model), images(3, 16, 16)
    assert [block.name for block in blocks] == [f"blocks.{i}.branch" for i in range(3)]
    shallow = drop_blocks(model, blocks[:2])
    net.blocks[0], net.blocks[1] = nn.Identity(), nn.Sequential(net.blocks[1].shortcut, nn.ReLU())
    assert_close(shallow(x), net(x))
    assert count_params(shallow) == sum(p.numel() for p in net.parameters())
    assert sum(node.kind == "relu" for node in shallow.graph.nodes) == 4


def test_attentions_and_mlps_go_one_by_one():
    net, model = built(ViT, 3, 24, 24)
    blocks, x = {block.name: block for block in find_blocks(model)}, images(3, 24, 24)
    assert list(blocks) == [f"layers.{i}.{part}" for i in range(3) for part in ("attention", "mlp")]
    shallow = drop_blocks(model, [blocks["layers.0.mlp"], blocks["layers.1.attention"]])
    first, second, third = net.layers
    assert_close(shallow(x), net.read(third(second.feed(first.attend(net.embed(x))[0]))))
    assert not any(key.startswith("layers.1.norms.0") for key in shallow.state_dict())


def test_a_post_norm_layer_keeps_its_norms():
    net, model = built(lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 5, 16)
    attention, _ = find_blocks(model)
    x = images(5, 16)
    normed = net.norm1(x)
    expected = net.norm2(normed + net.linear2(torch.relu(net.linear1(normed))))
    assert_close(drop_blocks(model, [attention])(x), expected)


def test_each_loss_is_that_of_dropping_the_block():
    _, model = built(ResNet, 3, 16, 16)
    model.tensor("head.weight").data *= 100  # or float32 cannot tell the outputs apart
    x = images(3, 16, 16).sigmoid().numpy()
    feed = Feed(secateur.load_dataset({"x_train": x, "x_test": x}), model.card)
    calibration, blocks = (
        Calibration.of(model, Context(source=model, feed=feed)),
        find_blocks(model),
    )
    (batch,) = calibration.batches()
    losses = block_losses(model, [(block,) for block in blocks], calibration, lambda _: None)
    for block, loss in zip(blocks, losses, strict=True):
        p, q = (
            m(batch.main_input).softmax(1).double() for m in (model, drop_blocks(model, [block]))
        )
        kl = (p * (p / q).log()).sum(1)
        assert loss == pytest.approx(kl.sqrt().mean().square().item(), rel=0.02)


def test_skip_connections_that_concatenate_are_no_blocks():
    assert find_blocks(built(UNet, 3, 16, 16)[1]) == []
