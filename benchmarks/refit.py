"""Pruning with no training on models that the defaults were not tuned on.

python -m benchmarks.refit resnet50 [--macs 0.56] [--passes 2]
"""

import argparse
import os
import resource

import torch

import secateur
from benchmarks.cases import IMAGENETTE, imagenette, timm_resnet


def vit() -> secateur.Model:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    options = {"mean": [0.5] * 3, "std": [0.5] * 3, "keep_classes": IMAGENETTE.split()}
    return secateur.capture(module, torch.zeros(1, 3, 224, 224), **options)


CASES = {
    "resnet18": (lambda: timm_resnet("resnet18"), 0.5),
    "resnet50": (lambda: timm_resnet("resnet50"), 0.56),
    "vit": (vit, 0.7),
}


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--macs", type=float)
    parser.add_argument("--passes", type=int, default=2)
    arguments = parser.parse_args()
    load, macs = CASES[arguments.case]
    step = {"type": "prune", "budget": {"macs": arguments.macs or macs}, "passes": arguments.passes}
    result = secateur.run([step], model=load(), dataset=imagenette())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"top-1 {result.before.top1:.4f} -> {result.after.top1:.4f} at "
        f"{result.after.macs / result.before.macs:.4f} of the MACs, in "
        f"{result.steps[0].seconds:.0f} s and {peak:.1f} GB"
    )


if __name__ == "__main__":
    main()
