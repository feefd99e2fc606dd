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

# One size on each side of the line between images that are decoded once and those that stream.
KINDS = [(64, "PNG"), (160, "JPEG")]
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


def measure(path: Path, side: int) -> tuple[float, float]:
    """CPU seconds to open, and the peak resident MB of opening and training for one epoch."""
    from secateur import load_dataset, load_model, run

    start = time.process_time()
    dataset = load_dataset(path)
    seconds = time.process_time() - start
    model = load_model(
        architecture="convnet:width=2,depth=3,norm=none,pooling=max",
        input_size=(3, side, side),
        num_classes=CLASSES,
    )
    run([{"type": "train", "epochs": 1, "batch_size": 32}], model=model, dataset=dataset)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller dataset")
    fewer = parser.parse_args().images
    os.environ.pop("SECATEUR_CACHE_DIR", None)
    spawn = multiprocessing.get_context("spawn")
    print(
        "| Images | Count | Decoded, MB | Opening, CPU s | Peak memory, MB |\n|---|---|---|---|---|"
    )
    for side, kind in KINDS:
        for count in (fewer, 10 * fewer):
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, spawn) as fresh_process,
            ):
                write_zip(path := Path(folder, "images.zip"), count, side, kind)
                seconds, peak = fresh_process.submit(measure, path, side).result()
            decoded = count * 3 * side**2 / 1e6
            row = f"{side}x{side} {kind}", f"{count:,}", f"{decoded:,.0f}", f"{seconds:.2f}"
            print(f"| {' | '.join(row)} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
