"""The `evaluate` step, and the measures of a model before and after a job."""

import math
import zlib
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.data.feed import Split
from secateur.evaluation.inference import Predictor
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.events import Reporter
from secateur.spec.models import Card
from secateur.tasks.confusion import ConfusionMatrix

_MOST_ANSWERS = 2**24
_MOST_IDLE_CLASSES = 256
_MOST_CONFUSED_CLASSES = 1024


@dataclass(frozen=True)
class Evaluation:
    """What one pass of a model over a split leaves."""

    tally: ConfusionMatrix
    answers: Tensor
    """The predicted classes in order; of a large segmentation split, every k-th pixel's."""
    checksum: int


# A job asks for its input model's marks several times: before, in `evaluate`, and for agreement.
_marks: WeakKeyDictionary[Split, WeakKeyDictionary[Model, Evaluation]] = WeakKeyDictionary()


def evaluate(model: Model, step: Evaluate, context: Context) -> tuple[Model, EvaluateResult]:
    """Score a model, class by class too."""
    feed = context.data
    split = feed.report if step.split is None else feed.split(step.split)
    if step.images is not None:
        split = split.subset(step.images, context.seed)
    if not split.labelled:
        context.reporter.warn(f"the split {split.name!r} has no labels, so it gives no scores")
    span = Span(context.reporter, "evaluating", end=1)
    tally = mark(model, split, context.device, span).tally
    measures = _measure(
        model, split, context.source, context.device, Span(context.reporter, "evaluating", 1, 1)
    )
    names = _class_names(feed.card, tally)
    return model, EvaluateResult(
        **dict(measures),
        per_class=tally.per_class(names),
        confusion=tally.confusion([*names]) if 0 < len(names) <= _MOST_CONFUSED_CLASSES else None,
    )


def measure(
    model: Model,
    split: Split | None,
    *,
    device: torch.device,
    reporter: Reporter,
    reference: Model | None = None,
) -> Measures:
    """A model's size, its scores on `split`, and how often it agrees there with `reference`."""
    return _measure(model, split, reference, device, Span(reporter, "scoring", end=1))


def mark(model: Model, split: Split, device: torch.device, span: Span) -> Evaluation:
    """Run a model over a split, unless it has been run there with these very weights."""
    known = _marks.setdefault(split, WeakKeyDictionary())
    weights = checksum(model)
    if model in known and known[model].checksum == weights:
        return known[model]
    tally, answers = ConfusionMatrix(), []
    with reusing_memory():
        for batch, logits in Predictor(model, device).sweep(split, span):
            if batch.labels is not None:
                tally.add(logits, batch.labels)
            classes = logits.argmax(1).reshape(len(logits), -1)
            stride = math.ceil(len(split) * classes.shape[1] / _MOST_ANSWERS)
            answers.append(classes[:, ::stride].flatten().int().cpu())
    known[model] = Evaluation(tally, torch.cat(answers), weights)
    return known[model]


def checksum(model: Model) -> int:
    """A number that changes when any of the model's tensors does."""
    value = 0
    for tensor in model.state_dict().values():
        value = zlib.crc32(
            tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data, value
        )
    return value


def weight_sparsity(model: Model) -> float:
    weights = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    zeros = sum(weight.numel() - int(weight.count_nonzero()) for weight in weights)
    return zeros / max(1, sum(weight.numel() for weight in weights))


def _measure(
    model: Model, split: Split | None, reference: Model | None, device: torch.device, span: Span
) -> Measures:
    fields: dict[str, Any] = {}
    if split is not None and model.card.task is not None:
        marks = mark(model, split, device, span)
        fields = {"split": split.name, "images": len(split), **_scores(marks.tally)}
        if reference is not None:
            same = marks.answers == mark(reference, split, device, span).answers
            fields["agreement"] = int(same.sum()) / len(same)
    return Measures(
        macs=count_macs(model),
        params=count_params(model),
        sparsity=weight_sparsity(model),
        **fields,
    )


def _scores(tally: ConfusionMatrix) -> dict[str, Any]:
    if not tally.counted:
        return {}
    shared = {
        "loss": tally.loss if math.isfinite(tally.loss) else None,
        "interval": tally.interval(),
    }
    if tally.segments:
        return {"miou": tally.score, "pixel_accuracy": tally.accuracy, **shared}
    return {"top1": tally.accuracy, "top5": tally.top5, **shared}


def _class_names(card: Card, tally: ConfusionMatrix) -> dict[int, str]:
    listed = range(tally.classes) if tally.classes <= _MOST_IDLE_CLASSES else tally.occurring()
    names = dict(enumerate(("background",) * card.class_offset + (card.classes or ())))
    return {index: names.get(index, str(index)) for index in listed}
