"""Trials on ImageNet's 1,000 classes, where a net has no channels to spare.

Every model is scored as its ONNX file, image by image against the dense one.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch

import secateur
from benchmarks.bench.peer import SETTINGS, Peer
from benchmarks.cases import context_for, imagenet, imagenet_model
from benchmarks.latency import shares
from secateur.compress.judge import set_aside_for_probe
from secateur.cost.macs import count_macs
from secateur.data.feed import Split
from secateur.evaluation.paired import set_aside
from secateur.evaluation.probe import Probe
from secateur.pipeline.steps import run_step
from secateur.prune.resolution import lower_resolution, smaller_sizes
from secateur.runtimes.ort import load_onnx, onnx_file
from secateur.spec.compression import Compress
from secateur.spec.errors import BudgetError
from secateur.spec.events import Reporter
from secateur.tasks.classification import paired_interval

_PEER_IMAGES = 128  # for each setting that is tried; the best one then gets them all


class Printer(Reporter):
    def __init__(self) -> None:
        self._start = time.monotonic()

    def log(self, message: str) -> None:
        print(f"  {time.monotonic() - self._start:5.0f} s: {message}", flush=True)

    warn = log


def dense(name: str, save: str, images: int) -> dict:
    context = context_for(imagenet_model(name), imagenet())
    split = context.data.report.subset(images, 0)
    logits, labels = logits_of(context.source, split)
    torch.save((torch.from_numpy(split.indices), logits, labels), save)
    return {"top1": (logits.argmax(1) == labels).float().mean().item(), "images": len(split)}


def ours(name: str, reference: str, **options: object) -> dict:
    """With a `max_drop`, it is scored on the half of the images that the search has not seen."""
    step, source = Compress(**options), imagenet_model(name)
    context = context_for(source, imagenet(), reporter=Printer())
    if step.max_drop is not None:
        context = replace(context, unseen=set_aside(context.data))
    start, cpu = time.monotonic(), time.process_time()
    try:
        model, result = run_step(source, step, context)
    except BudgetError as refusal:
        return {"refused": str(refusal)}
    row = {"seconds": time.monotonic() - start, "cpu_seconds": time.process_time() - cpu}
    row |= result.model_dump(include={"savings", "changes", "unused"})
    row["recipe"] = result.chosen.recipe
    if int8 := [each.speedup for each in result.tried if each.recipe == ("quantize",)]:
        row["over_int8"] = result.chosen.speedup / max(int8)
    return row | _scores(model, source, context.data.report, reference)


def resized(name: str, reference: str, latency: float) -> dict:
    """What a user might try first: the largest plain resize that meets the budget."""
    source = imagenet_model(name)
    context = context_for(source, imagenet())
    side, model = plain_resize(source, latency)
    return {"side": side, **_scores(model, source, context.data.report, reference)}


def plain_resize(source: secateur.Model, latency: float) -> tuple[int, secateur.Model]:
    for size in smaller_sizes(source):
        model = lower_resolution(source, size)
        few_enough = count_macs(model) <= 1.1 * latency * count_macs(source)
        if few_enough and shares(source, [model])[0] <= latency:
            break
    return size[0], model


def peer(name: str, reference: str, macs: float) -> dict:
    """Torch-Pruning with the setting of least divergence. Its search is free."""
    source, module = imagenet_model(name), timm.create_model(f"{name}.a1_in1k", pretrained=True)
    context = context_for(source, imagenet())
    probe, tried = Probe(set_aside_for_probe(context, _PEER_IMAGES // 2)[0], context), {}
    theirs = probe.outputs(source)
    trial = Peer(source, module, context.data, 0, images=_PEER_IMAGES, align=16)
    for setting in SETTINGS:
        ratio = trial.ratio(setting, macs)
        model = trial.captured(trial.prune(setting, ratio))
        if count_macs(model) <= macs * count_macs(source):
            tried[setting, ratio] = probe.divergence(probe.outputs(model), theirs)
            print(f"  {setting}: divergence {tried[setting, ratio]:.3f}", flush=True)
    best, ratio = min(tried, key=tried.get)
    tool = Peer(source, module, context.data, 0, align=16)
    model = tool.captured(tool.prune(best, ratio))
    return vars(best) | _scores(model, source, context.data.report, reference)


def logits_of(model: secateur.Model, split: Split) -> tuple[torch.Tensor, torch.Tensor]:
    run = load_onnx(model.int8 or onnx_file(model))
    pairs = [(run(*batch.inputs)[0], batch.labels) for batch in split.batches(4)]
    logits, labels = zip(*pairs, strict=True)
    return torch.cat(logits), torch.cat(labels)


def _scores(model: secateur.Model, source: secateur.Model, split: Split, reference: str) -> dict:
    indices, theirs, labels = torch.load(Path(reference))
    shared = np.isin(indices, split.indices)
    theirs, labels = theirs[shared], labels[shared]
    logits, _ = logits_of(model, replace(split, indices=indices[shared].numpy()))
    was, now = ((each.argmax(1) == labels).numpy() for each in (theirs, logits))
    divergence = torch.nn.functional.kl_div(
        logits.log_softmax(1), theirs.log_softmax(1), reduction="batchmean", log_target=True
    )
    return {
        "images": len(labels),
        "lost": float(was.mean() - now.mean()),
        "interval": paired_interval(was, now, 0.95),
        "kl": divergence.item(),
        "macs": count_macs(model) / count_macs(source),
        "latency": shares(source, [model])[0],
    }
