"""How often a good result gets a warning, and how often a ruined one gets none.

    python -m benchmarks.warning_rates [SUBJECT ...]

Each job sees a few samples: with their labels, without them, or with no task either. Whether its
result is good or ruined is then settled by the labels of other samples, which the job never saw.
"""

import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional

import secateur
from benchmarks import detection
from benchmarks.cases import SHARED, cifar10, cifar_resnet
from secateur.data.feed import Feed
from secateur.evaluation.measures import measure
from secateur.quantize.int8 import as_delivered
from secateur.spec.events import Reporter
from secateur.spec.metrics import metric_info

GOOD, RUINED = 0.03, 0.15
"""The share of its score that a good result loses at most, and a ruined one at least."""
GOOD_DECIBELS, RUINED_DECIBELS = 0.5, 3.0

INT8 = {"type": "quantize", "images": 32, "tolerance": None}
INT4 = {"type": "quantize", "precision": "int4", "images": 32, "tolerance": None}
EVERY_VIEW = ("labels", "no labels", "no task")


def pruned(macs: float, method: str = "refit") -> dict:
    return {"type": "prune", "budget": {"macs": macs}, "method": method}


@dataclass(frozen=True)
class Subject:
    model: secateur.Model
    data: secateur.Dataset
    steps: tuple[dict, ...]
    scored: int
    """The samples that a job is scored on. Up to three times as many others judge it."""
    views: tuple[str, ...] = EVERY_VIEW[:2]


def resnet() -> Subject:
    steps = INT8, INT4, *(pruned(macs, "magnitude") for macs in (0.9, 0.5))
    return Subject(cifar_resnet(20), cifar10(), steps, 200, EVERY_VIEW)


def detector() -> Subject:
    data = secateur.load_dataset(detection.DATA)
    steps = INT8, pruned(0.8, "magnitude")
    return Subject(detection.load("fastestdet"), data, steps, 64, EVERY_VIEW)


def embedder() -> Subject:
    name = "hf:sentence-transformers/all-MiniLM-L6-v2"
    model = secateur.load_model(architecture=name, pretrained=True)
    data = secateur.load_dataset(SHARED / "data/stsb.zip")
    return Subject(model, data, (INT8, pruned(0.2, "magnitude")), 64, EVERY_VIEW)


def reranker() -> Subject:
    """STS-B's pairs, which are relevant from a score of 3."""
    name = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
    with zipfile.ZipFile(SHARED / "data/stsb.zip") as archive:
        lines = archive.read("dev.tsv").decode().splitlines()[1:]
    pairs = (line.split("\t") for line in lines)
    rows = [{"query": a, "passage": b, "label": int(float(score) >= 3)} for a, b, score in pairs]
    data = secateur.load_dataset(rows, test_share=0.5)
    model = secateur.load_model(architecture=name, pretrained=True)
    return Subject(model, data, (INT8, pruned(0.2, "magnitude")), 100)


def trained(
    net: nn.Module, x: Tensor, y: Tensor, loss: Callable, task: str, scored: int
) -> Subject:
    """A small net, trained here on half of the samples."""
    order = torch.randperm(len(x))
    seen, unseen = order[: len(x) // 2], order[len(x) // 2 :]
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(400):
        batch = seen[torch.randint(len(seen), (8 if x.ndim == 4 else 64,))]
        optimizer.zero_grad()
        loss(net(x[batch]), y[batch]).backward()
        optimizer.step()
    arrays = {"x_train": x[seen], "y_train": y[seen], "x_test": x[unseen], "y_test": y[unseen]}
    options = {"mean": [0.0]} if x.ndim == 4 else {}
    model = secateur.capture(net.eval(), x[:2], task=task, **options)
    steps = INT8, pruned(0.7), pruned(0.03, "magnitude")
    return Subject(model, secateur.load_dataset(arrays), steps, scored)


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(96, outputs))


def convnet(outputs: int) -> nn.Module:
    layers = (nn.Conv2d(n, 24, 3, padding=d, dilation=d) for n, d in ((3, 1), (24, 2), (24, 1)))
    hidden = (each for layer in layers for each in (layer, nn.ReLU()))
    return nn.Sequential(*hidden, nn.Conv2d(24, outputs, 1))


def digits() -> tuple[Tensor, Tensor]:
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    return x.float() / 16, y


def binary() -> Subject:
    """Whether a digit is odd."""
    x, y = digits()

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())

    return trained(mlp(64, 1), x, y % 2, loss, "binary", 200)


def multilabel() -> Subject:
    """A digit's four bits."""
    x, y = digits()
    bits = (y[:, None] >> torch.arange(4) & 1).float()
    return trained(
        mlp(64, 4), x, bits, functional.binary_cross_entropy_with_logits, "multilabel", 200
    )


def regressor() -> Subject:
    """A digit's value, and its ink."""
    x, y = digits()
    targets = torch.stack([y / 3, x.mean(1) * 10], 1)
    return trained(mlp(64, 2), x, targets, functional.mse_loss, "regression", 200)


def streets() -> tuple[Tensor, Tensor]:
    """CamVid at 24 by 32, with sky, road and the rest for classes."""
    data = secateur.load_dataset(SHARED / "data/camvid.zip")
    model = secateur.capture(nn.Conv2d(3, 12, 1), torch.zeros(2, 3, 24, 32), mean=[0.0])
    batch = next(Feed(data, model.card).split("train").batches(512))
    return batch.inputs[0], (batch.labels == 0) + 2 * (batch.labels == 3)


def segmenter() -> Subject:
    return trained(convnet(3), *streets(), functional.cross_entropy, "segmentation", 48)


def denoiser() -> Subject:
    clean, _ = streets()
    noisy = (clean + 0.1 * torch.randn_like(clean)).clamp(0, 1)
    return trained(convnet(3), noisy, clean, functional.mse_loss, "image", 48)


SUBJECTS = (
    resnet, detector, embedder, reranker, binary, multilabel, regressor, segmenter, denoiser,
)  # fmt: skip


def part(data: secateur.Dataset, scored: slice, *, labelled: bool = True) -> secateur.Dataset:
    """Some training samples, and these of the last split's."""
    last, splits = [*data.splits][-1], {}
    for name, some in (("train", slice(300)), (last, scored)):
        order = np.random.default_rng(0).permutation(len(data.splits[name]))
        splits[name] = data.splits[name].take(np.sort(order[some]))
    summary = data.summary.model_copy(update={"unsplit": False})
    if labelled:
        return replace(data, splits=splits, summary=summary)
    bare = dict.fromkeys(("labels", "targets", "masks", "pixels"))
    splits = {name: replace(samples, **bare) for name, samples in splits.items()}
    summary = summary.model_copy(update={"task": None, "classes": ()})
    return replace(data, splits=splits, summary=summary, legend=None)


def without_task(model: secateur.Model) -> secateur.Model:
    unknown = dict.fromkeys(("task", "num_classes", "classes", "detections"))
    return secateur.Model(model.graph, model.tensors(), model.card.model_copy(update=unknown))


def truth(model: secateur.Model, subject: Subject, feed: Feed) -> tuple[str, str]:
    """`good`, `ruined` or `between`, and the scores that say so."""
    options = {"device": torch.device("cpu"), "reporter": Reporter(), "reference": subject.model}
    was, now = (measure(m, feed.report, **options) for m in (subject.model, as_delivered(model)))
    lost, limits = (was.score - now.score) / was.score, (GOOD, RUINED)
    if metric_info(was.metric).relative:
        lost, limits = was.score - now.score, (GOOD_DECIBELS, RUINED_DECIBELS)
    kind = "good" if lost <= limits[0] else "ruined" if lost >= limits[1] else "between"
    return kind, f"{was.metric} {was.score:.3f} to {now.score:.3f}"


def main() -> None:
    counts, start = Counter(), time.process_time()
    print("| Model | Step | Given | Truth | On other samples | The job's drop | Warning |")
    print("|---" * 7 + "|")
    for make in (each for each in SUBJECTS if each.__name__ in (sys.argv[1:] or [each.__name__])):
        torch.manual_seed(0)
        subject = make()
        others = part(subject.data, slice(subject.scored, 4 * subject.scored))
        feed = Feed(others, subject.model.card)
        for view in subject.views:
            data = part(subject.data, slice(subject.scored), labelled=view == "labels")
            model = without_task(subject.model) if view == "no task" else subject.model
            for step in subject.steps:
                result = secateur.run([step], model=model, dataset=data)
                kind, scores = truth(result.model, subject, feed)
                counts[kind, bool(result.warnings)] += 1
                what = step.get("precision") or f"{step.get('method', 'int8')}"
                what += f" {step['budget']['macs']}" if "budget" in step else ""
                after = result.after
                drop = (
                    f"{after.metric} {after.output_error if after.drop is None else after.drop:.3f}"
                )
                warning = result.warnings[0].partition(":")[0][:40] if result.warnings else ""
                row = make.__name__, what, view, kind, scores, drop, warning
                print(f"| {' | '.join(row)} |", flush=True)
    for kind in ("good", "between", "ruined"):
        print(f"{kind}: {counts[kind, True]} of {counts[kind, True] + counts[kind, False]} warned")
    print(f"in {time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
