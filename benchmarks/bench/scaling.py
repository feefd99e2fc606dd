"""How pruning's time grows with depth, and its memory with the calibration images."""

import time

import secateur
from benchmarks.cases import cifar10, cifar_resnet, context_for
from secateur.architectures.cifar_resnet import CifarResNet
from secateur.prune.steps import prune
from secateur.spec.pruning import Prune


def depth(blocks: int, images: int) -> dict:
    """A ResNet of this many blocks a stage, with random weights, which take as long as any."""
    stock = cifar_resnet(20)
    model = secateur.capture(CifarResNet(6 * blocks + 2, 3, 10).eval(), stock.example())
    model.card = stock.card
    for name, tensor in model.tensors().items():
        if name.endswith("bn2.weight"):
            tensor /= blocks  # or the stream overflows
    return _pruned(model, images)


def memory(images: int) -> dict:
    return _pruned(cifar_resnet(20), images)


def _pruned(model: secateur.Model, images: int) -> dict:
    context, start = context_for(model, cifar10()), time.perf_counter()
    prune(model, Prune(budget={"macs": 0.5}, images=images), context)
    return {"seconds": time.perf_counter() - start}
