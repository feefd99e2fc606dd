"""Makes something to try Secateur on: `images/`, and `net.pt2`, which is trained on them.

The images are a sample of Fashion-MNIST (Zalando Research, MIT licence) that comes with Secateur.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import secateur

CLASSES = "tshirt trouser pullover dress coat sandal shirt sneaker bag boot"


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(block(1, 32), block(32, 64), block(64, 128))
        self.head = nn.Linear(128 * 3 * 3, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(x).view(-1, 128 * 3 * 3))


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def write_images(folder: Path, every: int = 1) -> None:
    sample = np.load(files("secateur_app.demo") / "fashion_mnist.npz")
    for split in ("train", "test"):
        for label, name in enumerate(CLASSES.split()):
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            images = sample[f"x_{split}"][sample[f"y_{split}"] == label]
            for number, pixels in enumerate(images[::every]):
                Image.fromarray(pixels.squeeze()).save(folder / split / name / f"{number}.png")


def train(folder: Path) -> secateur.Result:
    model = secateur.capture(Net(), torch.zeros(2, 1, 28, 28), mean=[0.29], std=[0.35])
    steps = [{"type": "train", "epochs": 4, "lr": 0.003}]
    return secateur.run(steps, model=model, dataset=secateur.load_dataset(folder))


if __name__ == "__main__":
    write_images(Path("images"))
    result = train(Path("images"))
    result.model.save("net.pt2")
    print(f"Wrote images/ and net.pt2, which gets {result.after.top1:.1%} of them right.")
