"""The loss, divergence, probe and metrics of each task for images, on the GPU."""

import pytest
import torch
from torch import nn

import secateur
from secateur.spec.tasks import TASKS
from tests.detection import scenes
from tests.detection.nets import SIDE, yolov8
from tests.model.nets import inputs, randomised
from tests.prune.kit import Kit

IMAGES = inputs(40).sigmoid()
COLOURS = IMAGES.mean((2, 3))


def pooled(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, width))


CASES = {
    "classification": (pooled(3), COLOURS.argmax(1)),
    "binary": (pooled(1), (COLOURS[:, 0] > 0.5).long()),
    "multilabel": (pooled(3), (COLOURS > 0.5).long()),
    "embedding": (pooled(6), COLOURS.argmax(1)),
    "regression": (pooled(3), COLOURS),
    "segmentation": (nn.Conv2d(8, 3, 1), IMAGES.argmax(1)),
    "image": (nn.Conv2d(8, 3, 1), 1 - IMAGES),
    "outputs": (pooled(3), None),
}
"""For each task, a head and the labels."""


def model_and_dataset(task, folder):
    if task == "detection":
        net, example = yolov8(Kit(narrow=True)), inputs(2, (3, SIDE, SIDE)).sigmoid()
        model = secateur.capture(net, example, task=task, classes=scenes.NAMES)
        return model, secateur.load_dataset(scenes.coco(folder, 12))
    head, labels = CASES[task]
    net = randomised(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), head))
    data = {"x": IMAGES} | ({} if labels is None else {"y": labels})
    return secateur.capture(net, IMAGES[:2], task=task), secateur.load_dataset(data)


@pytest.mark.parametrize("task", [*CASES, "detection"])
def test_each_task(task, on_gpu, tmp_path):
    model, dataset = model_and_dataset(task, tmp_path / "data")
    steps = [
        *[{"type": "train", "epochs": 1}] * TASKS[task].learns,
        {"type": "prune", "budget": {"macs": 0.7}, "passes": 1},
        {"type": "distill", "epochs": 1},
    ]
    with on_gpu():
        result = secateur.run(steps, model=model, dataset=dataset)
    assert result.model.card.task == task
    assert result.after.macs <= 0.7 * result.before.macs
    assert torch.tensor(result.after.output_error).isfinite()
