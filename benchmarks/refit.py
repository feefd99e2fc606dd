"""Accuracy, time and memory of pruning with no training.

python -m benchmarks.refit resnet56 [--seeds 3] [--distill] [--epoch]
"""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import secateur

SHARED = Path(os.environ.get("SECATEUR_TEST_DATA", "../shared"))
IMAGENETTE = """n01440764 n02102040 n02979186 n03000684 n03028079 n03394916 n03417042 n03425413
    n03445777 n03888257"""


def cifar_resnet(depth: int) -> secateur.Model:
    (checkpoint,) = SHARED.glob(f"checkpoints/resnet{depth}-*.th")
    return secateur.load_model(checkpoint, architecture=f"cifar_resnet{depth}")


def resnet50() -> secateur.Model:
    name = "timm:resnet50.a1_in1k"
    return secateur.load_model(architecture=name, pretrained=True, keep_classes=IMAGENETTE.split())


def vit() -> secateur.Model:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    options = {"mean": [0.5] * 3, "std": [0.5] * 3, "keep_classes": IMAGENETTE.split()}
    return secateur.capture(module, torch.zeros(1, 3, 224, 224), **options)


CASES: dict[str, tuple[Callable[[], secateur.Model], str, float]] = {
    "resnet20": (lambda: cifar_resnet(20), "cifar10.zip", 0.5),
    "resnet56": (lambda: cifar_resnet(56), "cifar10.zip", 0.5),
    "resnet50": (resnet50, "imagenette.zip", 0.56),
    "vit": (vit, "imagenette.zip", 0.7),
}


def timed(step: dict, model: secateur.Model, data: secateur.Dataset, seed: int):
    """The result, and the CPU seconds of the step alone, which other load hardly changes."""
    marks = []

    def mark(event: object) -> None:
        if getattr(event, "step", None) == 0:
            marks.append(time.process_time())

    result = secateur.run([step], model=model, dataset=data, seed=seed, on_event=mark)
    return result, marks[-1] - marks[0]


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--macs", type=float)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epoch", action="store_true", help="also time one dense training epoch")
    parser.add_argument("--distill", action="store_true", help="then distil for one epoch")
    arguments = parser.parse_args()
    load, archive, macs = CASES[arguments.case]
    model, data = load(), secateur.load_dataset(SHARED / "data" / archive)

    scores, times = [], []
    for seed in range(arguments.seeds):
        step = {"type": "prune", "budget": {"macs": arguments.macs or macs}}
        result, seconds = timed(step, model, data, seed)
        scores.append(result.after.top1)
        times.append(seconds)
        print(
            f"seed {seed}: top-1 {result.before.top1:.4f} -> {result.after.top1:.4f} at "
            f"{result.after.macs / result.before.macs:.4f} of the MACs, in {seconds:.1f} CPU s",
            flush=True,
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"mean top-1 {statistics.mean(scores):.4f}; peak memory {peak:.2f} GB", flush=True)
    if arguments.distill:
        after = secateur.run(
            [{"type": "distill", "epochs": 1}], model=result.model, dataset=data
        ).after
        print(f"after one epoch of distillation: top-1 {after.top1:.4f}", flush=True)
    if arguments.epoch:
        result, seconds = timed({"type": "train", "epochs": 1}, model, data, 0)
        training = result.steps[0]
        print(
            f"one epoch of {training.images} images in {training.precision}: {seconds:.1f} CPU s; "
            f"pruning takes {statistics.mean(times) / seconds:.2f} of that"
        )


if __name__ == "__main__":
    main()
