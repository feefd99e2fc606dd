"""Draws fashion_mnist.npz from the four original files, which Debian's dataset-fashion-mnist has.

python -m secateur_app.demo.draw_sample /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPLITS = {"train": ("train", 540), "test": ("t10k", 100)}
"""The originals' prefix, and the images to draw of each class."""


def _read(path: Path, header: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def draw(folder: Path) -> dict[str, NDArray[np.uint8]]:
    random = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    for split, (prefix, count) in SPLITS.items():
        images = _read(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = _read(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        picks = [random.permutation(np.flatnonzero(labels == label))[:count] for label in range(10)]
        chosen = np.sort(np.concatenate(picks))
        arrays |= {f"x_{split}": images[chosen], f"y_{split}": labels[chosen]}
    return arrays


if __name__ == "__main__":
    target = Path(__file__).with_name("fashion_mnist.npz")
    np.savez_compressed(target, allow_pickle=False, **draw(Path(sys.argv[1])))
