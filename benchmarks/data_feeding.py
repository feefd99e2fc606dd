"""What opening, decoding and feeding CIFAR-10 cost beside a training step of ResNet-20.

python benchmarks/data_feeding.py

Times are CPU time on one thread. The data comes from SECATEUR_TEST_DATA (default ../shared).
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from secateur import load_dataset, load_model
from secateur.data.batch import Batch
from secateur.data.feed import Feed
from secateur.memory import reusing_memory

DATA = Path(os.environ.get("SECATEUR_TEST_DATA", Path(__file__).parents[2] / "shared"))
BATCH = 128
STEPS = 20


def timed(work: Callable[[], object]) -> tuple[float, object]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def read_everything(feed: Feed) -> int:
    splits = map(feed.split, feed.dataset.splits)
    return sum(len(batch.main_input) for split in splits for batch in split.batches(BATCH))


def compare_with_training(feed: Feed, model: torch.nn.Module) -> None:
    model.train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        images = batch.main_input.contiguous(memory_format=torch.channels_last)
        F.cross_entropy(model(images), batch.labels).backward()
        optimizer.step()

    batches, pairs = feed.train.batches(BATCH, seed=0, augment=True), []
    with reusing_memory():
        for _ in range(STEPS):
            feeding, batch = timed(partial(next, batches))
            pairs.append((feeding, timed(partial(step, batch))[0]))
    feeding, training = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"a batch of {BATCH}: {feeding * 1e3:.1f} ms to feed and augment, "
        f"{training * 1e3:.0f} ms to train ({feeding / training:.1%})"
    )


def main() -> None:
    torch.set_num_threads(1)
    model = load_model(architecture="cifar_resnet20")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SECATEUR_CACHE_DIR"] = cache
        for state in ("empty cache", "filled cache"):
            opening, dataset = timed(partial(load_dataset, DATA / "data/cifar10.zip"))
            feed = Feed(dataset, model.card)
            reading, count = timed(partial(read_everything, feed))
            print(f"{state}: {opening:.1f} s to open, {reading:.1f} s to read {count:,} images")
        compare_with_training(feed, model)


if __name__ == "__main__":
    main()
