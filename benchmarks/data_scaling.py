"""Opening time and training memory, for a dataset and for one with ten times the images.

python benchmarks/data_scaling.py [--images 2000]
"""

import argparse
import io
import multiprocessing
import os
import resource
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

# One size on each side of the line between images that are decoded once and those that stream.
KINDS = [(64, "PNG"), (160, "JPEG"), (64, "DataLoader")]
CLASSES = 10
TEST_IMAGES = 200


def write_zip(path: Path, count: int, side: int, kind: str) -> None:
    rng = np.random.default_rng(0)
    pictures = []
    for _ in range(100):
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(stream := io.BytesIO(), kind)
        pictures.append(stream.getvalue())
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            name = f"{'test' if index < TEST_IMAGES else 'train'}/c{index % CLASSES}/{index}"
            archive.writestr(f"{name}.{kind}", pictures[index % len(pictures)])


def measure(source: Path | dict[str, DataLoader], side: int) -> tuple[float, float]:
    """CPU seconds to open, and the peak resident MB of opening and training for one epoch."""
    from secateur import load_dataset, load_model, run

    start = time.process_time()
    dataset = load_dataset(source)
    seconds = time.process_time() - start
    model = load_model(
        architecture="convnet:width=2,depth=3,norm=none,pooling=max",
        input_size=(3, side, side),
        num_classes=CLASSES,
    )
    run([{"type": "train", "epochs": 1, "batch_size": 32}], model=model, dataset=dataset)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


class Noise:
    """A map-style dataset of random images."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.random.default_rng(index).random((3, 64, 64), np.float32), index % CLASSES


def loaders(count: int) -> dict[str, DataLoader]:
    sizes = {"train": count - TEST_IMAGES, "test": TEST_IMAGES}
    return {split: DataLoader(Noise(size), 32) for split, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller dataset")
    parser.add_argument("--kind", choices=[kind for _, kind in KINDS], help="only this one")
    fewer, only = (options := parser.parse_args()).images, options.kind
    os.environ.pop("SECATEUR_CACHE_DIR", None)
    spawn = multiprocessing.get_context("spawn")
    print(
        "| Images | Count | Decoded, MB | Opening, CPU s | Peak memory, MB |\n|---|---|---|---|---|"
    )
    for side, kind in (each for each in KINDS if only in (None, each[1])):
        for count in (fewer, 10 * fewer):
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, spawn) as fresh_process,
            ):
                if kind == "DataLoader":
                    source = loaders(count)
                else:
                    write_zip(source := Path(folder, "images.zip"), count, side, kind)
                seconds, peak = fresh_process.submit(measure, source, side).result()
            decoded = count * 3 * side**2 / 1e6
            row = f"{side}x{side} {kind}", f"{count:,}", f"{decoded:,.0f}", f"{seconds:.2f}"
            print(f"| {' | '.join(row)} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
