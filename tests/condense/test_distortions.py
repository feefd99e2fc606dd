from typing import get_args

import numpy as np
import pytest
import torch

import secateur
from secateur.data.distortions import DistortionParameters
from secateur.data.feed import Feed
from secateur.spec.distortions import DcAugmentation, DcOperation, DsaAugmentation, DsaOperation
from secateur.spec.models import Card
from tests.condense.samples import TINY, insects
from tests.train import lab

KINDS = [DsaAugmentation(type="dsa", operations=[name]) for name in get_args(DsaOperation)]
KINDS += [DcAugmentation(type="dc", operations=[name], noise=1) for name in get_args(DcOperation)]
EVERY = pytest.mark.parametrize("options", KINDS, ids=lambda o: f"{o.type}-{o.operations[0]}")


def images(count=4, size=(10, 14)):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(0))


def fixed(operation, *numbers, **strengths):
    row = torch.tensor([*numbers, 0, 0, 0][:4]).float()
    return DistortionParameters(
        DsaAugmentation(type="dsa", **strengths), (operation,), row[None, None]
    )


@EVERY
def test_gradients_reach_the_pixels(options):
    """Every operation is affine in the pixels, so its gradient must predict a change exactly."""
    draw = DistortionParameters.new(options, np.random.default_rng(0), 4)
    before, change, weights = images(12).split(4)
    before = before.clone().requires_grad_()
    (draw(before) * weights).sum().backward()
    expected = ((draw(before + change) - draw(before)) * weights).sum()
    assert not torch.allclose(draw(before), before)
    assert before.grad.flatten(1).any(1).all()
    assert (before.grad * change).sum().item() == pytest.approx(expected.item(), abs=1e-3)


@EVERY
def test_one_row_changes_batches_of_any_size_alike(options):
    draw = DistortionParameters.new(options, np.random.default_rng(2), 1)
    few, many = images(1), images(1).repeat(5, 1, 1, 1)
    assert torch.allclose(draw(many), draw(few).expand_as(many), atol=1e-6)
    own = DistortionParameters.new(options, np.random.default_rng(2), 5)(many)
    assert not torch.allclose(own, own[:1])


def test_operations_by_hand():
    x = images(1, (8, 16))
    assert torch.equal(fixed("flip", 0.2)(x), x.flip(3))
    assert torch.equal(fixed("flip", 0.7)(x), x)
    moved = fixed("crop", 0.999, 0)(x)  # as far as it goes: 2 of 16 across, 1 of 8 down
    assert torch.equal(moved[..., 1:, :-2], x[..., :-1, 2:])
    assert not moved[..., 0, :].any() and not moved[..., -2:].any()
    hole = fixed("cutout", 0.5, 0.5)(x) == 0
    assert hole[..., 2:6, 4:12].all() and hole.sum() == 3 * 4 * 8
    assert torch.allclose(fixed("color", 1, 0.5, 0.5)(x), x + 0.5, atol=1e-6)
    grey = x.mean(1, keepdim=True).expand_as(x)
    assert torch.allclose(fixed("color", 0.5, 0, 0.5)(x), grey, atol=1e-6)
    assert torch.allclose(fixed("color", 0.5, 0.5, 0)(x), (x + x.mean()) / 2, atol=1e-6)
    halved = fixed("scale", 1, 1, scale=2)(x)[..., 2:6, 4:12]
    assert torch.allclose(halved, torch.nn.functional.avg_pool2d(x, 2), atol=1e-5)
    turned = fixed("rotate", 1, rotate=90)(x)[..., 4:12]  # an oblong's middle turns unsheared
    assert torch.allclose(turned, x[..., 4:12].rot90(1, (2, 3)), atol=1e-5)


def test_one_operation_a_batch_or_all():
    random = np.random.default_rng(0)

    def drawn(mirror=True, **options):
        kind = DsaAugmentation(type="dsa", **options)
        return {
            DistortionParameters.new(kind, random, 1, mirror=mirror).operations for _ in range(100)
        }

    assert drawn() == {(name,) for name in get_args(DsaOperation)}
    assert drawn(per_batch="all") == {get_args(DsaOperation)}
    assert ("flip",) not in drawn(mirror=False)


@pytest.mark.parametrize("options", [KINDS[0], DcAugmentation(type="dc")], ids=["dsa", "dc"])
def test_training_batches_are_the_same_sharded_or_resumed(options):
    card = Card(input_size=(3, 8, 8), task="classification", num_classes=3, weights="random")
    split = Feed(insects(), card).train

    def second(**how):
        return [batch.main_input for batch in split.batches(6, seed=1, **how)][
            1 - how.get("start", 0)
        ]

    whole = second(augment=options)
    assert not torch.allclose(whole, second())
    assert torch.equal(whole, second(augment=options, start=1))
    assert torch.allclose(whole[1::2], second(augment=options, shard=(1, 2)), atol=1e-6)


@pytest.mark.parametrize("kind", ["dsa", "dc"])
def test_train_takes_both_kinds(kind):
    model = secateur.load_model(architecture=TINY, input_size=(3, 8, 8), num_classes=3)
    steps = [{"type": "train", "epochs": 3, "augment": {"type": kind}, "precision": "float32"}]
    assert secateur.run(steps, model=model, dataset=insects()).after.top1 > 0.7


def test_masks_would_not_follow_so_a_segmenter_is_refused():
    steps = [{"type": "train", "augment": {"type": "dsa"}}]
    with pytest.raises(secateur.SecateurError, match="classifiers of images"):
        secateur.run(steps, model=lab.segmenter(), dataset=lab.regions())
