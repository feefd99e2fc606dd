"""A whole search on many architectures with random weights, its files, and its plan's replay.

python -m benchmarks.searches [--goal max_drop] [NAME ...]

It shows that every kind of cut runs on them, or says why not. It says nothing of accuracy.
"""

import argparse
import os
import tempfile
import time
import traceback

import torch

import secateur
from benchmarks.architectures import build

NAMES = """mobilevit_xxs levit_128s convnextv2_atto deit_tiny_patch16_224 edgenext_xx_small
    ghostnet_100 mixer_s32_224 resnest14d pvt_v2_b0 efficientvit_b0"""
GOALS = {"budget": {"budget": {"macs": 0.5}}, "max_drop": {"max_drop": 0.05}}
SIDE, IMAGES = 64, 16


def check(name: str, goal: dict) -> str:
    """What the search tried. It raises where any part fails."""
    net, example = build(name, SIDE)
    noise = torch.rand(2, 2 * IMAGES, *example.shape[1:])
    inputs = {
        "model": secateur.capture(net, example[:1]),
        "dataset": secateur.load_dataset({"x_train": noise[0], "x_test": noise[1]}),
    }
    step = {"type": "compress", "images": IMAGES, "epochs": 1, "minutes": 1.5, **goal}
    result = secateur.run([step], **inputs)
    with tempfile.TemporaryDirectory() as folder:
        result.save(folder)
    if result.plan:
        again = secateur.run(result.plan, **inputs).model
        torch.testing.assert_close(again.state_dict(), result.model.state_dict(), atol=0, rtol=0)
    return ", ".join(dict.fromkeys(kind for each in result.steps[0].tried for kind in each.recipe))


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0.01")  # speed is not what this table shows
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[f"timm:{name}" for name in NAMES.split()])
    parser.add_argument("--goal", choices=GOALS, default="budget")
    arguments, failed = parser.parse_args(), False
    print("| Architecture | Tried | CPU s |\n|---|---|---|")
    for name in arguments.names:
        start = time.process_time()
        try:
            tried = check(name, GOALS[arguments.goal])
        except Exception as fault:
            traceback.print_exc()
            tried, failed = f"FAILED: {fault!r:.300}", True
        print(f"| {name} | {tried} | {time.process_time() - start:.0f} |", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
