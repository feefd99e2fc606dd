"""ECC and the decompositions on ResNet-20 and CIFAR-10, each beside refit pruning.

python -m benchmarks.methods tucker cp svd refit tucker+distill ecc ecc-peer [--epochs 1]
"""

import argparse
import time

import secateur
from benchmarks.cases import cifar10, cifar_resnet

HALF, ECC_BUDGET = {"macs": 0.5}, {"macs": 0.6}


def recipes(epochs: float) -> dict[str, list[dict]]:
    distill = {"type": "distill", "epochs": epochs, "recovery": False}
    alone = {
        m: [{"type": "decompose", "method": m, "budget": HALF}] for m in ("tucker", "cp", "svd")
    }
    alone["refit"] = [{"type": "prune", "budget": HALF}]
    return {
        **alone,
        **{f"{name}+distill": [*steps, distill] for name, steps in alone.items()},
        "ecc": [{"type": "prune", "method": "ecc", "budget": ECC_BUDGET, "epochs": epochs}],
        "ecc-peer": [{"type": "prune", "budget": ECC_BUDGET}, distill],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=recipes(1))
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    model, data = cifar_resnet(20), cifar10()
    print("| Recipe | MACs | Latency | Test top-1 | CPU seconds |\n|---|---|---|---|---|")
    for name in arguments.names:
        start = time.process_time()
        result = secateur.run(recipes(arguments.epochs)[name], model=model, dataset=data)
        print(
            f"| {name} | {result.after.macs / result.before.macs:.3f} | "
            f"{result.speed.latency.ratio:.2f} | {result.after.top1:.4f} | "
            f"{time.process_time() - start:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
