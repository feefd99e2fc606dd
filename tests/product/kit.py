"""A user's project, at the smallest size at which a job still has something to show."""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import secateur

ROOT = Path(__file__).parents[2]

MARKUP = '<img src=x onerror="alert(1)">'
CLASSES = sorted([MARKUP, "=SUM(A1)", 'it\'s "quoted"', "猫" * 40])
NAME = f"</script>{MARKUP} 猫 it's"
PRUNE = {"type": "prune", "budget": {"macs": 0.5}, "images": 32}


def make_project(folder):
    """Noisy 12x12 images, whose class is their brightness."""
    random = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 15)):
        for label, name in enumerate(CLASSES):
            (folder / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                level = random.normal(50 + 50 * label, 18)
                pixels = random.normal(level, 30, (12, 12, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / "images" / split / name / f"{number}.png")
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        for inputs in (3, 16)
    ]
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    # 0.4 is a whole pixel value. At 0.5, every pixel lies on a tie of the rounding to int8.
    model = secateur.capture(net, torch.zeros(2, 3, 12, 12), mean=[0.4], std=[0.25])
    steps = [{"type": "train", "epochs": 8, "batch_size": 16, "lr": 0.02, "precision": "float32"}]
    data = secateur.load_dataset(folder / "images")
    secateur.run(steps, model=model, dataset=data).model.save(folder / "net.pt2")
    return folder


def blocks(page, language):
    """The code of a page of the manual."""
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shortened(step):
    """A step from the manual, with less time to spend."""
    if "latency" in step.get("budget", ()):  # which a busy machine may be too noisy to decide
        step = {**step, "budget": {"macs": step["budget"]["latency"]}}
    if step["type"] == "resize":  # the project's images have 12 pixels a side
        return {**step, "size": 8}
    if step["type"] == "compress":
        return {**step, "minutes": 0.01, "epochs": 0, "images": 32}
    if step["type"] in ("prune", "decompose", "quantize"):
        return {**step, "images": 32}
    return {**step, "epochs": min(step["epochs"], 1)} if "epochs" in step else step
