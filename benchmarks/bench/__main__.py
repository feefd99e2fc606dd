"""Secateur beside Torch-Pruning, a plain resize and a plain PyTorch loop.

    python -m benchmarks.bench [PART...] [--quick] [--out FOLDER]

The parts are imagenet, untrained, trained and costs, and on request kinds.
Trials that have a result in the folder are not run again: delete it to measure afresh.
"""

import argparse
import os
from pathlib import Path

import torch

from benchmarks.bench import plots, tables
from benchmarks.bench.ledger import Ledger, MissingError
from benchmarks.bench.suite import FULL, QUICK, Suite
from secateur.runtimes import runtime_of
from secateur.spec.speed import Target

PARTS = {
    part.__name__: part
    for part in (tables.imagenet, tables.untrained, tables.trained, tables.costs, tables.kinds)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS)[:-1], metavar="|".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="small models alone, and short runs")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}; there are {', '.join(PARTS)}")
    threads = os.environ.setdefault("OMP_NUM_THREADS", "1")
    device, size = (
        "cuda" if torch.cuda.is_available() else "cpu",
        "quick" if arguments.quick else "full",
    )
    folder, size = arguments.out / f"{size}-{device}", QUICK if arguments.quick else FULL

    suite = Suite(size, Ledger(folder, runs=True))
    sections = [
        f"{runtime_of(Target(device=device)).hardware}, "
        f"{threads} thread(s), torch {torch.__version__}"
    ]
    sections += ["\n".join(PARTS[name](suite)) for name in arguments.parts]
    (folder / "results.md").write_text("\n\n".join(sections) + "\n")
    print("", *sections, sep="\n\n")
    try:
        plots.draw(Suite(size, Ledger(folder, runs=False)), folder / "accuracy.png")
    except MissingError:
        print("\nThe plots need the parts `untrained` and `trained`.")
    else:
        print(f"\nThe plots are in {folder / 'accuracy.png'}")


if __name__ == "__main__":
    main()
