import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from secateur.cost.macs import count_macs
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import lower_resolution
from secateur.prune.tokens import find_encoder, merge_tokens
from secateur.runtimes.onnx_export import translate_onnx
from tests.cuts.nets import ResNet, ViT, built, images


def tome(net, image, count):
    """The paper's algorithm on one image, token by token, with lists of what each stands for."""
    x = net.embed(image[None])
    members = [[index] for index in range(x.shape[1])]
    for layer in net.layers:
        sizes = torch.tensor([float(len(group)) for group in members])
        x, keys = layer.attend(x, sizes.log()[None])
        keys = F.normalize(keys[0].mean(0), dim=1)
        sources, targets = range(1, len(members), 2), range(2, len(members), 2)
        nearest = {s: max(targets, key=lambda t, s=s: keys[s] @ keys[t]) for s in sources}
        leaving = sorted(sources, key=lambda s: keys[s] @ keys[nearest[s]])[-count:]
        groups = [[0], *([s] for s in sources if s not in leaving)]
        groups += [[t, *(s for s in leaving if nearest[s] == t)] for t in targets]
        x = torch.stack([sizes[group] @ x[0, group] / sizes[group].sum() for group in groups])
        members = [[index for token in group for index in members[token]] for group in groups]
        x = layer.feed(x[None])
    places = {index: place for place, group in enumerate(members) for index in group}
    return net.read(x[:, [places[index] for index in range(len(places))]])


@pytest.mark.parametrize(
    ("answer", "fused"), [("class", True), ("class", False), ("mean", True), ("all", True)]
)
def test_tokens_merge_as_in_the_paper(answer, fused):
    net, model = built(lambda: ViT(answer, fused), 3, 24, 24)
    merged, x = merge_tokens(model, find_encoder(model), 7), images(3, 24, 24)
    assert_close(merged(x), torch.cat([tome(net, image, 7) for image in x]))
    assert not torch.allclose(merged(x), net(x), atol=1e-3)


def test_the_last_mlp_runs_on_the_class_token_alone():
    net, model = built(ViT, 3, 24, 24)
    exact, x = merge_tokens(model, find_encoder(model), 0), images(3, 24, 24)
    assert_close(exact(x), net(x))
    assert count_macs(model) - count_macs(exact) == 36 * 2 * 16 * 32


def test_merged_tokens_at_a_lower_resolution_are_saved_in_every_format(tmp_path):
    small = lower_resolution(built(lambda: ViT("mean"), 3, 24, 24)[1], (20, 20))
    merged = merge_tokens(small, find_encoder(small), 5)
    assert translate_onnx(merged)
    for suffix in ("safetensors", "pt2", "onnx"):
        assert merged.save(tmp_path / f"model.{suffix}").exists()


def test_a_convolutional_net_has_no_tokens():
    with pytest.raises(InapplicableError, match="no stack of attentions"):
        find_encoder(built(ResNet, 3, 16, 16)[1])
