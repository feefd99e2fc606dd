"""How well condensed images train, and the CPU time that making them takes.

python -m benchmarks.condense cifar10 [--tiles 1] [--architectures convnet lenet]
python -m benchmarks.condense fashion --method dc [--options '{"iterations": 200}']
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import secateur
from benchmarks.cases import cifar10
from secateur.spec.events import Log, Progress

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
GARMENTS = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"

CASES = {
    "cifar10": (cifar10, 10),
    "fashion": (lambda: secateur.load_dataset(FASHION, classes=GARMENTS.split()), 1),
}


class Stopwatch:
    """CPU seconds by phase, which other load on the machine hardly changes."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._phase, self._since = "starting", time.process_time()

    def __call__(self, event: object) -> None:
        if isinstance(event, Log):
            print(f"[{time.process_time():5.0f} s] {event.message}", flush=True)
        elif isinstance(event, Progress):
            now = time.process_time()
            self.seconds[self._phase] += now - self._since
            self._phase, self._since = event.phase, now


def without_test(dataset: secateur.Dataset) -> secateur.Dataset:
    """A tenth of the training images in place of the test split, to choose settings by."""
    train = dataset.splits["train"]
    order = np.random.default_rng(0).permutation(len(train))
    held, rest = np.split(order, [len(train) // 10])
    return replace(dataset, splits={"train": train.take(rest), "test": train.take(held)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--method", default="expert")
    parser.add_argument("--tiles", type=int)
    parser.add_argument("--options", type=json.loads, default={}, help="more fields of the step")
    parser.add_argument("--architectures", nargs="+")
    parser.add_argument("--protocol", default="short")
    parser.add_argument("--epochs", type=int, help="of the evaluation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="a folder for the images and the report")
    parser.add_argument("--holdout", action="store_true", help="score on held-out training images")
    args = parser.parse_args()

    load, images_per_class = CASES[args.case]
    evaluation = {key: vars(args)[key] for key in ("architectures", "protocol", "epochs", "seeds")}
    step = {"type": "condense", "images_per_class": images_per_class, "method": args.method}
    step |= {"tiles": args.tiles, "evaluation": evaluation, **args.options}
    dataset, stopwatch = without_test(load()) if args.holdout else load(), Stopwatch()
    result = secateur.run([step], dataset=dataset, on_event=stopwatch)
    if args.save:
        result.save(args.save)

    for phase, seconds in stopwatch.seconds.items():
        print(f"{phase}: {seconds:.0f} CPU seconds")
    for trial in result.steps[0].trials:
        for name, spread in (("condensed", trial.condensed), ("random", trial.random)):
            deviation = "" if spread.std is None else f" ± {spread.std:.1%}"
            print(f"{trial.architecture}, {name}: {spread.mean:.1%}{deviation}")


if __name__ == "__main__":
    main()
