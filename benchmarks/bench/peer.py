"""Torch-Pruning on ResNets, at its best."""

from copy import deepcopy
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
import torch_pruning
from torch import nn
from torch_pruning import importance

import secateur
from secateur.cost.macs import count_macs
from secateur.data.batch import Batch
from secateur.data.feed import Feed

CRITERIA = {
    "magnitude": importance.GroupMagnitudeImportance,
    "taylor": importance.GroupTaylorImportance,
    "bn_scale": importance.BNScaleImportance,
    "fpgm": importance.FPGMImportance,
    "lamp": importance.LAMPImportance,
}
IMAGES = 1024  # as many as Secateur calibrates on


@dataclass(frozen=True)
class Setting:
    criterion: str
    ranking: str
    """`uniform` takes the same share of every layer; the others rank all layers' channels."""


SETTINGS = [Setting(*pair) for pair in product(CRITERIA, ("uniform", "global", "unnormalised"))]
SETTINGS.remove(Setting("lamp", "unnormalised"))  # LAMP is itself a normalisation


class Peer:
    """`module` is the class that `dense` was captured from."""

    def __init__(
        self,
        dense: secateur.Model,
        module: nn.Module,
        feed: Feed,
        seed: int,
        images: int = IMAGES,
        align: int | None = None,
    ) -> None:
        self._dense, self._device = dense, "cuda" if torch.cuda.is_available() else "cpu"
        self._module, self._align = module.eval(), align
        self._module.load_state_dict(dense.state_dict(), strict=False)
        self._module.to(self._device, memory_format=torch.channels_last)
        batches = feed.train.subset(images, seed).batches(64, seed=seed, device=self._device)
        self._batches: list[Batch] = list(batches)

    def ratio(self, setting: Setting, macs: float) -> float:
        """The least share of the channels to ask for, so that this share of the MACs is left."""
        low, high = 0.0, 1.0
        for _ in range(9):
            middle = (low + high) / 2
            fits = _macs(self._cut(setting, middle), self._dense) <= macs * count_macs(self._dense)
            low, high = (low, middle) if fits else (middle, high)
        return high

    def prune(self, setting: Setting, ratio: float) -> nn.Module:
        """Cut, and estimate the batch norms' statistics again."""
        module = self._cut(setting, ratio)
        with torch.no_grad():
            torch.optim.swa_utils.update_bn([batch.main_input for batch in self._batches], module)
        return module.eval()

    def captured(self, module: nn.Module) -> secateur.Model:
        model = secateur.capture(module.cpu(), self._dense.example())
        model.card = self._dense.card.model_copy(update={"weights": "derived"})
        return model

    def _cut(self, setting: Setting, ratio: float) -> nn.Module:
        if setting.criterion == "taylor" and self._module.conv1.weight.grad is None:
            for batch in self._batches:
                F.cross_entropy(self._module(batch.main_input), batch.labels).backward()
        module = deepcopy(self._module)
        for copy, original in zip(module.parameters(), self._module.parameters(), strict=True):
            copy.grad = original.grad
        options = {"normalizer": None} if setting.ranking == "unnormalised" else {}
        # It cuts inside blocks: it cannot follow CIFAR's zero-padded shortcuts, and does worse on
        # the others.
        ends = ("conv2", "downsample.0", "linear", "fc")
        streams = [m for name, m in module.named_modules() if name.endswith(ends)]
        torch_pruning.pruner.BasePruner(
            module,
            self._batches[0].main_input[:1],
            importance=CRITERIA[setting.criterion](**options),
            global_pruning=setting.ranking != "uniform",
            pruning_ratio=ratio,
            ignored_layers=[module.conv1, *streams],
            round_to=self._align,
        ).step()
        module.zero_grad()
        return module


@torch.no_grad()
def _macs(module: nn.Module, dense: secateur.Model) -> int:
    """By Secateur's count, which leaves out norms and activations."""
    counts = []

    def count(layer: nn.Module, _: object, output: torch.Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(count)
    module(dense.example(1).to(module.conv1.weight.device))
    return sum(counts)
