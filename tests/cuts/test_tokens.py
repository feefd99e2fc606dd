import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from secateur.cost.macs import count_macs
from secateur.prune.encoder import find_encoder
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import lower_resolution
from secateur.prune.tokens import merge_tokens, merged_share, schedules
from secateur.runtimes.onnx_export import translate_onnx
from tests.cuts.nets import ResNet, ViT, built, images


def class_attention(layer, x, sizes):
    queries, keys, _ = layer.attention.qkv(layer.norms[0](x[0])).view(-1, 3, 2, 8).unbind(1)
    scores = (queries[0] * keys).sum(2) / 8**0.5  # (tokens, heads)
    return (scores + sizes.log()[:, None]).softmax(0).mean(1)


def merging(net, image, schedule):
    """One image, token by token, with lists of what each stands for."""
    x = net.embed(image[None])
    members = [[index] for index in range(x.shape[1])]
    for layer, left in zip(net.layers, schedule, strict=True):
        sizes = torch.tensor([float(len(group)) for group in members])
        mass = (class_attention(layer, x, sizes) if net.answer == "class" else sizes).sqrt()
        x, keys = layer.attend(x, sizes.log()[None])
        if not left:
            return net.read(layer.feed(x))
        keys = F.normalize(torch.cat(list(keys[0]), 1), dim=1)
        costs = (1 - keys @ keys.T) * mass * mass[:, None] / (mass + mass[:, None])
        sources, targets = range(1, len(members), 2), range(2, len(members), 2)
        nearest = {s: min(targets, key=costs[s].__getitem__) for s in sources}
        leaving = sorted(sources, key=lambda s: costs[s, nearest[s]])[: len(members) - 1 - left]
        groups = [[0], *([s] for s in sources if s not in leaving)]
        groups += [[t, *(s for s in leaving if nearest[s] == t)] for t in targets]
        weights = mass * sizes.sqrt()
        x = torch.stack([weights[group] @ x[0, group] / weights[group].sum() for group in groups])
        members = [[index for token in group for index in members[token]] for group in groups]
        x = layer.feed(x[None])
    places = {index: place for place, group in enumerate(members) for index in group}
    return net.read(x[:, [places[index] for index in range(len(places))]])


@pytest.mark.parametrize(
    ("answer", "fused"), [("class", True), ("class", False), ("mean", True), ("all", False)]
)
def test_tokens_merge_as_they_do_one_by_one(answer, fused):
    net, model = built(lambda: ViT(answer, fused), 3, 24, 24)
    schedule = (29, 18, 0 if answer == "class" else 15)
    merged, x = merge_tokens(model, find_encoder(model), schedule), images(3, 24, 24)
    assert_close(merged(x), torch.cat([merging(net, image, schedule) for image in x]))
    assert not torch.allclose(merged(x), net(x), atol=1e-3)


@pytest.mark.parametrize("answer", ["class", "mean"])
def test_each_schedule_is_cheaper_than_the_last(answer):
    model = built(lambda: ViT(answer), 3, 24, 24)[1]
    offered = schedules(encoder := find_encoder(model))
    shares = [merged_share(encoder, schedule) for schedule in offered]
    assert shares == sorted(shares, reverse=True)
    assert offered[0][:2] == (36, 36)
    # Attentions over 37, 37 and 19 tokens, and MLPs of twice the work over 37, 19 and 10.
    assert merged_share(encoder, (36, 18, 9)) == pytest.approx((93 + 2 * 66) / (9 * 37), abs=1e-6)
    assert count_macs(merge_tokens(model, encoder, offered[-1])) < count_macs(model)


def test_the_last_mlp_runs_on_the_class_token_alone():
    net, model = built(ViT, 3, 24, 24)
    exact, x = merge_tokens(model, find_encoder(model), (36, 36, 0)), images(3, 24, 24)
    assert_close(exact(x), net(x))
    assert count_macs(model) - count_macs(exact) == 36 * 2 * 16 * 32


@pytest.mark.parametrize(("answer", "last"), [("class", 0), ("mean", 10)])
def test_merged_tokens_at_a_lower_resolution_are_saved_in_every_format(answer, last, tmp_path):
    small = lower_resolution(built(lambda: ViT(answer), 3, 24, 24)[1], (20, 20))
    merged = merge_tokens(small, find_encoder(small), (20, 15, last))
    assert translate_onnx(merged)
    for suffix in ("safetensors", "pt2", "onnx"):
        assert merged.save(tmp_path / f"model.{suffix}").exists()


def test_a_convolutional_net_has_no_tokens():
    with pytest.raises(InapplicableError, match="no stack of attentions"):
        find_encoder(built(ResNet, 3, 16, 16)[1])
