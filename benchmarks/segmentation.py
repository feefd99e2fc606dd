"""Train ERFNet on CamVid, prune it to half its MACs, distil it, and compare test mIoU.

    python benchmarks/segmentation.py [--dense FILE] [--seed N]

Every option but the epochs is the product's default. The data is in SECATEUR_TEST_DATA.
"""

import argparse
import os
import time
from pathlib import Path

import secateur

TRAIN = [{"type": "train", "epochs": 30}]
COMPRESS = [
    {"type": "prune", "budget": {"macs": 0.5}},
    {"type": "evaluate"},
    {"type": "distill", "epochs": 5, "recovery": False},
]
MOST_LOST = 0.02


def dense_model(data: secateur.Dataset, file: Path | None, seed: int) -> secateur.Model:
    if file and file.exists():
        return secateur.load_model(file)
    model = secateur.load_model(architecture="erfnet", num_classes=11, input_size=(3, 192, 256))
    start = time.process_time()
    model = secateur.run(TRAIN, model=model, dataset=data, seed=seed).model
    print(f"trained in {time.process_time() - start:.0f} s of CPU time")
    if file:
        model.save(file)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dense", type=Path, help="a .safetensors file to keep the dense model in")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    shared = Path(os.environ.get("SECATEUR_TEST_DATA", Path(__file__).parents[2] / "shared"))
    data = secateur.load_dataset(shared / "data" / "camvid.zip", ignore_label=11)

    dense = dense_model(data, options.dense, options.seed)
    start = time.process_time()
    result = secateur.run(COMPRESS, model=dense, dataset=data, seed=options.seed)
    print(f"pruned, distilled and scored in {time.process_time() - start:.0f} s of CPU time")
    distilled = result.steps[2]
    print(f"rate {distilled.lr:g}; holdout from {distilled.start} to {distilled.kept}")

    print("| ERFNet | MACs | Parameters | Test mIoU | 95% interval |\n|---|---|---|---|---|")
    rows = {"Dense": result.before, "Pruned": result.steps[1], "Distilled": result.after}
    for name, row in rows.items():
        low, high = row.interval
        size = f"{row.macs / 1e9:.2f} G | {row.params / 1e6:.2f} M"
        print(f"| {name} | {size} | {row.miou:.4f} | {low:.3f} to {high:.3f} |")
    if (lost := result.before.miou - result.after.miou) > MOST_LOST:
        raise SystemExit(f"lost {lost:.4f} of mIoU, more than {MOST_LOST}")


if __name__ == "__main__":
    main()
