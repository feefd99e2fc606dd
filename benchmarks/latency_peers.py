"""Accuracy at equal measured latency: a latency budget, a MACs budget, and Torch-Pruning.

    python -m benchmarks.latency_peers [--latency 0.6] [--images 128]

timm's ResNet-18 on Imagenette, with no training. The others are steered to the latency that the
latency budget reached, and each is shown at the nearest that it got.
"""

import argparse
from collections.abc import Callable

import timm
import torch
import torch_pruning

import secateur
from benchmarks.cases import IMAGENETTE, context_for, imagenette, timm_resnet
from benchmarks.latency import shares
from secateur.prune import steps
from secateur.spec.pruning import Prune

NAME = "resnet18.a1_in1k"
TRIES, NEAR = 4, 0.015


def steer(
    make: Callable[[float], secateur.Model], dense: secateur.Model, goal: float
) -> tuple[secateur.Model, float]:
    """Correct the share that `make` is asked for until its model measures as `goal`."""
    asked, made = goal, []
    for _ in range(TRIES):
        model = make(asked)
        made.append((model, *shares(dense, [model])))
        if abs(made[-1][1] - goal) < NEAR:
            break
        asked *= goal / made[-1][1]
    return min(made, key=lambda pair: abs(pair[1] - goal))


def peer(share: float, dense: secateur.Model, images: list[torch.Tensor]) -> secateur.Model:
    """By group magnitude, in multiples of 16, and with batch-norm statistics estimated again."""
    module, example = timm.create_model(NAME, pretrained=True).eval(), dense.example(1)
    torch_pruning.pruner.BasePruner(
        module,
        example,
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=1 - share**0.5,
        ignored_layers=[module.fc],
        round_to=16,
    ).step()
    torch.optim.swa_utils.update_bn(images, module)
    stock = secateur.load_model(architecture=f"timm:{NAME}", pretrained=True).card
    options = {"mean": stock.mean, "std": stock.std, "classes": stock.classes}
    model = secateur.capture(module.eval(), example, keep_classes=IMAGENETTE.split(), **options)
    model.card = dense.card
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--latency", type=float, default=0.6)
    parser.add_argument("--images", type=int, default=128)
    arguments = parser.parse_args()
    dense, data = timm_resnet("resnet18"), imagenette()
    context = context_for(dense, data)
    split = context.data.train.subset(arguments.images, 0)
    images = [batch.main_input for batch in split.batches(32, seed=0)]

    def prune(budget: dict[str, float]) -> secateur.Model:
        return steps.prune(dense, Prune(budget=budget, images=arguments.images), context)[0]

    def report(name: str, model: secateur.Model, share: float) -> None:
        after = secateur.run([{"type": "evaluate"}], model=model, dataset=data).after
        print(f"| {name} | {share:.3f} | {after.macs / 1e9:.2f} G | {after.top1:.3f} |", flush=True)

    ours = prune({"latency": arguments.latency})
    (goal,) = shares(dense, [ours])
    report("Latency budget", ours, goal)
    report("Torch-Pruning", *steer(lambda share: peer(share, dense, images), dense, goal))
    report("MACs budget", *steer(lambda share: prune({"macs": share}), dense, goal))


if __name__ == "__main__":
    main()
