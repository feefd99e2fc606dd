"""Trials of accuracy: each tool prunes a CIFAR ResNet, and the same distillation may follow."""

import time
from dataclasses import asdict
from pathlib import Path

import torch

import secateur
from benchmarks.bench.peer import SETTINGS, Peer, Setting
from benchmarks.cases import cifar10, cifar_resnet, context_for
from benchmarks.latency import shares
from secateur.architectures.cifar_resnet import CifarResNet
from secateur.context import Context
from secateur.cost.macs import count_macs
from secateur.evaluation.holdout import Holdout, merit
from secateur.evaluation.measures import measure
from secateur.prune.steps import prune
from secateur.span import Span
from secateur.spec.events import Reporter
from secateur.spec.pruning import Prune
from secateur.spec.training import Distill, Train
from secateur.train.steps import distill, train


def dense(depth: int) -> dict:
    context = _context(depth)
    return _scores(context.source, context)


def ours(depth: int, macs: float, seed: int, save: str) -> dict:
    context, start = _context(depth, seed), time.perf_counter()
    model, _ = prune(context.source, Prune(budget={"macs": macs}), context)
    seconds = time.perf_counter() - start
    model.card = model.card.model_copy(update={"weights": "derived"})
    model.save(Path(save))
    return {"seconds": seconds, **_scores(model, context)}


def peer_setting(depth: int, macs: float) -> dict:
    """The setting that stays nearest to the dense model on the holdout. The search is free."""
    context = _context(depth)
    peer = Peer(context.source, CifarResNet(depth, 3, 10), context.data, 0)
    holdout, merits = Holdout(context, guide=context.source, augment=True), {}
    for setting in SETTINGS:
        model = peer.captured(peer.prune(setting, peer.ratio(setting, macs)))
        if count_macs(model) <= macs * count_macs(context.source):
            merits[setting] = merit(holdout.review(model, 0, Span(context.reporter, "")))
            print(f"  {setting}: divergence {-merits[setting]:.3f}", flush=True)
    return asdict(max(merits, key=merits.get))


def peer(depth: int, macs: float, seed: int, save: str, criterion: str, ranking: str) -> dict:
    context, setting = _context(depth, seed), Setting(criterion, ranking)
    ratio = Peer(context.source, CifarResNet(depth, 3, 10), context.data, seed).ratio(setting, macs)
    start = time.perf_counter()
    tool = Peer(context.source, CifarResNet(depth, 3, 10), context.data, seed)
    module = tool.prune(setting, ratio)
    seconds = time.perf_counter() - start
    model = tool.captured(module)
    model.save(Path(save))
    return {"seconds": seconds, **_scores(model, context)}


def distilled(depth: int, pruned: str, epochs: float) -> dict:
    context, model = _context(depth), secateur.load_model(pruned)
    start = time.perf_counter()
    model, result = distill(model, Distill(epochs=epochs, recovery=False), context)
    return {"seconds": time.perf_counter() - start, "lr": result.lr, **_scores(model, context)}


def dense_epoch(depth: int) -> dict:
    """Of the loop alone, by its own series: no set-up and no look at the holdout."""
    rates = []

    class Rates(Reporter):
        def point(self, iteration: int, **values: float) -> None:
            rates.append(values["images_per_second"])

    context = context_for(cifar_resnet(depth), cifar10(), reporter=Rates())
    _, result = train(context.source, Train(epochs=0.25), context)
    return {"seconds": result.images / torch.tensor(rates).median().item()}


def _context(depth: int, seed: int = 0) -> Context:
    """With every image decoded once, so that no trial pays for what the others find cached."""
    context = context_for(cifar_resnet(depth), cifar10(), seed=seed)
    for _ in context.data.train.batches(1024):
        pass
    return context


def _scores(model: secateur.Model, context: Context) -> dict:
    measures = measure(model, context.data.report, device=context.device, reporter=context.reporter)
    return {
        "top1": measures.top1,
        "macs": measures.macs / count_macs(context.source),
        "latency": shares(context.source, [model])[0],
    }
