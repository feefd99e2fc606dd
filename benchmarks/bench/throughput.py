"""Training images a second: Secateur, a plain PyTorch loop, and the bare model on ready batches."""

import statistics
import time
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import cycle, repeat

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.cases import cifar10, cifar_resnet, context_for
from secateur.architectures.cifar_resnet import CifarResNet
from secateur.spec.events import Reporter
from secateur.spec.models import Card
from secateur.spec.training import Train
from secateur.train.learner import Mode
from secateur.train.steps import train

BATCH, TURN = 64, 8  # images in a step; steps in a turn


class Pictures(Dataset):
    """As torchvision's CIFAR10 serves them: arrays in memory, transformed one by one."""

    def __init__(self, split, card: Card) -> None:
        images, _ = split.samples.read(split.indices[:4096], split.frame, None)
        self._images = images.permute(0, 2, 3, 1).contiguous().numpy()
        self._labels = split.samples.labels[split.indices[:4096]].tolist()
        self._transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(card.mean, card.std),
            ]
        )

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._transform(Image.fromarray(self._images[index])), self._labels[index]


def plain_steps(
    module: nn.Module, batches: Iterable, mode: Mode, device: torch.device
) -> Iterator[float]:
    module = deepcopy(module).to(device, memory_format=mode.memory_format).train()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4)
    for images, labels in batches:
        optimizer.zero_grad()
        with mode.autocast(device):
            logits = module(images.to(device, memory_format=mode.memory_format))
        loss = F.cross_entropy(logits.float(), labels.to(device))
        loss.backward()
        optimizer.step()
        yield loss.item()


class Turns(Reporter):
    """Stops Secateur's loop every few steps, to let the other loops take as many."""

    def __init__(self, others: dict[str, Iterator[float]]) -> None:
        self.seconds: dict[str, list[float]] = {name: [] for name in ("secateur", *others)}
        self._others, self._since = others, time.perf_counter()

    def snapshot(self, iteration: int, state: object) -> None:
        if iteration % TURN:
            return
        self.seconds["secateur"].append(time.perf_counter() - self._since)
        for name, steps in self._others.items():
            start = time.perf_counter()
            for _ in range(TURN):
                next(steps)
            self.seconds[name].append(time.perf_counter() - start)
        self._since = time.perf_counter()


def throughput(depth: int, rounds: int) -> dict:
    context = context_for(cifar_resnet(depth), cifar10())
    split, module = context.data.train, CifarResNet(depth, 3, 10)
    _, first = train(context.source, Train(epochs=32 * BATCH / len(split)), context)
    mode = Mode(first.layout, first.precision)
    loader = DataLoader(Pictures(split, context.source.card), BATCH, shuffle=True, drop_last=True)
    loaded = (batch for epoch in repeat(loader) for batch in epoch)
    batches = split.subset(4 * BATCH, 0).batches(BATCH, device=context.device)
    ready = cycle((batch.main_input, batch.labels) for batch in batches)
    turns = Turns(
        {
            "plain": plain_steps(module, loaded, Mode(), context.device),
            "bare": plain_steps(module, ready, mode, context.device),
        }
    )
    step = Train(epochs=(rounds + 1) * TURN * BATCH / len(split))
    train(context.source, step, context_for(context.source, cifar10(), reporter=turns))
    seconds = {name: torch.tensor(each[1:]) for name, each in turns.seconds.items()}  # warm only
    return {
        "images_per_second": TURN * BATCH / statistics.median(seconds["secateur"].tolist()),
        "mode": f"{mode.precision}, {mode.layout}",
        **{
            name: (seconds[name] / seconds["secateur"]).median().item()
            for name in ("plain", "bare")
        },
    }
