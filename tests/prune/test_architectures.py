"""A quick, varied part of the architectures benchmark, and real checkpoints on real data."""

import pytest

import secateur
from benchmarks.architectures import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "torchvision:shufflenet_v2_x1_0",
        "torchvision:lraspp_mobilenet_v3_large",
        "timm:deit_tiny_patch16_224",
        "timm:convnextv2_atto",
    ],
)
def test_an_architecture_is_pruned_trained_saved_and_loaded(name):
    row = check(name)
    assert row.counted == pytest.approx(row.macs)
    assert row.faults == 0


def test_resnet20_keeps_most_of_its_accuracy_at_half_the_macs_with_no_training(shared):
    checkpoint = shared / "checkpoints/resnet20-12fca82f.th"
    model = secateur.load_model(checkpoint, architecture="cifar_resnet20")
    data = secateur.load_dataset(shared / "data/cifar10.zip")
    result = secateur.run([{"type": "prune", "budget": {"macs": 0.5}}], model=model, dataset=data)
    assert result.before.top1 == 0.9173  # as published
    assert result.after.top1 > 0.87  # 88.2 on average over seeds, with a deviation of 0.35
    assert result.after.macs <= result.before.macs / 2
