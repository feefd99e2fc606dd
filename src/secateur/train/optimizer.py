"""Which parameters move, at what rate, and how the rate changes over the run."""

import math

import torch
from torch import nn

from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import select
from secateur.spec.training import Training


def rate_factor(step: Training, iteration: int, total: int) -> float:
    """The share of the peak rate that step `iteration`, counted from 0, is taken at."""
    warm = int(step.warmup * total)
    if iteration < warm:
        return (iteration + 1) / (warm + 1)
    if step.schedule == "cosine":
        return (1 + math.cos(math.pi * (iteration - warm) / (total - warm))) / 2
    if step.schedule == "step":
        return step.gamma ** sum(iteration / total >= share for share in step.milestones)
    return 1.0


def frozen_layers(model: Model, step: Training) -> list[str]:
    """The layers that `freeze` names, with those that run before them."""
    if step.freeze is None:
        return []
    layers = list(model.layers())
    last = select(layers, [step.freeze.through], "freeze.through")[-1]
    if last == layers[-1]:
        raise InvalidRequestError(
            f"freeze.through: {step.freeze.through!r} reaches the last layer, {last!r}, and "
            "leaves nothing to train; name an earlier one"
        )
    return layers[: layers.index(last) + 1]


def frozen_norms(model: Model, frozen: list[str]) -> list[nn.Module]:
    """The modules with running statistics among the frozen layers, or between them."""
    running = [model.layer_of(node) for node in model.graph.nodes]
    end = max((index for index, name in enumerate(running) if name in frozen), default=-1)
    return [
        module
        for name, module in model.named_modules()
        if getattr(module, "track_running_stats", False) and name in running[: end + 1]
    ]


def steady_tensors(model: Model) -> list[str]:
    """What a recovery leaves as it is: the head, and embedding tables.

    A few samples show only a few classes and words, and what they do not show would be forgotten.
    """
    graph = model.graph
    nodes = [node for node in graph.nodes if node.kind == "embedding"]
    head = graph.by_name.get(graph.outputs[0].name)
    if head and head.kind == "linear" and len(model.layers()) > len(nodes) + 1:
        nodes.append(head)
    return [ref.name for node in nodes for ref in node.operands if isinstance(ref, Stored)]


def layer_rates(model: Model, step: Training) -> dict[str, float]:
    """The peak rates that `layer_lr` gives, by parameter."""
    layers = model.layers()
    return {
        name: rate
        for pattern, rate in step.layer_lr.items()
        for layer in select(layers, [pattern], "layer_lr")
        for name in layers[layer]
    }


def build_optimizer(
    model: Model, step: Training, lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """An optimiser of the parameters that need gradients. Each group holds its rate as `peak`."""
    rates = layer_rates(model, step)
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = weight_decay if parameter.ndim >= 2 else 0.0
            members.setdefault((rates.get(name, lr), decay), []).append(parameter)
    groups = [
        {"params": parameters, "peak": rate, "weight_decay": decay}
        for (rate, decay), parameters in members.items()
    ]
    if step.optimizer == "sgd":
        return torch.optim.SGD(groups, lr, step.momentum, foreach=True)
    kind = torch.optim.AdamW if step.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, lr, (step.momentum, 0.999), fused=True)
