"""The `evaluate` step, and the measures of a model before and after a job."""

import math
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import torch

from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.data.feed import Split
from secateur.evaluation.inference import Predictor
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.events import Reporter
from secateur.tasks import task_of
from secateur.tasks.base import Evaluation
from secateur.tasks.metric import Metric

_MOST_ANSWERS = 2**24

# A job asks for its input model's several times: before, in `evaluate`, and for agreement.
_known: WeakKeyDictionary[Split, WeakKeyDictionary[Model, tuple[int, Evaluation]]] = (
    WeakKeyDictionary()
)


def evaluate(model: Model, step: Evaluate, context: Context) -> tuple[Model, EvaluateResult]:
    """Score a model, class by class too."""
    feed = context.data
    split = feed.report if step.split is None else feed.split(step.split)
    if step.images is not None:
        split = split.subset(step.images, context.seed)
    if not split.labelled:
        context.reporter.warn(f"the split {split.name!r} has no labels, so it gives no scores")
    span = Span(context.reporter, "evaluating", end=1)
    metric = evaluation_of(model, split, context.device, span).metric
    measures = _measure(
        model, split, context.source, context.device, Span(context.reporter, "evaluating", 1, 1)
    )
    return model, EvaluateResult(**dict(measures), **metric.breakdown(feed.card))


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


def evaluation_of(model: Model, split: Split, device: torch.device, span: Span) -> Evaluation:
    """Run a model over a split, unless it has been run there with these very weights."""
    known, weights = _known.setdefault(split, WeakKeyDictionary()), checksum(model)
    if model in known and known[model][0] == weights:
        return known[model][1]
    task = task_of(split.card)
    metric, answers = task.metric(), []
    with reusing_memory():
        for batch, output in Predictor(model, device).sweep(split, span):
            if batch.labels is not None:
                metric.add(output, batch)
            if (decided := task.decide(output)) is not None:
                decided = decided.reshape(len(batch), -1)
                stride = math.ceil(len(split) * decided.shape[1] / _MOST_ANSWERS)
                answers.append(decided[:, ::stride].int().cpu())
    known[model] = weights, Evaluation(metric, torch.cat(answers) if answers else None)
    return known[model][1]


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
    if split is not None:
        ours = evaluation_of(model, split, device, span)
        fields = {"split": split.name, "images": len(split), **_scores(ours.metric)}
        if reference is not None and ours.answers is not None:
            theirs = evaluation_of(reference, split, device, span).answers
            same = torch.as_tensor(ours.answers == theirs)
            fields["agreement"] = int(same.sum()) / same.numel()
    return Measures(
        macs=count_macs(model),
        params=count_params(model),
        sparsity=weight_sparsity(model),
        **fields,
    )


def _scores(metric: Metric) -> dict[str, Any]:
    if not metric.counted:
        return {}
    loss = metric.loss if math.isfinite(metric.loss or 0) else None
    headline = {"metric": metric.name, "score": metric.score, "interval": metric.interval()}
    return {**headline, "loss": loss, **metric.details()}
