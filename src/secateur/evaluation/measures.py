"""The `evaluate` step, and the measures of a model before and after a job."""

import math
from dataclasses import replace
from typing import Any

import torch

from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.data.split import Split
from secateur.evaluation.scoring import Scorer, evaluation_of
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.events import Reporter
from secateur.spec.metrics import metric_info
from secateur.tasks import task_of
from secateur.tasks.base import Predictions


def evaluate(model: Model, step: Evaluate, context: Context) -> tuple[Model, EvaluateResult]:
    """Score a model, class by class too."""
    feed = context.data
    split = feed.report if step.split is None else feed.split(step.split)
    if step.images is not None:
        split = split.subset(step.images, context.seed)
    if not split.labelled:
        context.reporter.warn(f"the split {split.name!r} has no labels, so it gives no scores")
    span = Span(context.reporter, "evaluating", end=1)
    evaluation = evaluation_of(model, split, context.device, span, context.source)
    measures = _measure(
        model, split, context.source, context.device, Span(context.reporter, "evaluating", 1, 1)
    )
    own = evaluation.metrics.get(task_of(feed.card).metric().name) if split.labelled else None
    return model, EvaluateResult(**dict(measures), **(own.breakdown(feed.card) if own else {}))


def measure(
    model: Model,
    split: Split | None,
    *,
    device: torch.device,
    reporter: Reporter,
    reference: Model | None = None,
    relearnt: bool = False,
) -> Measures:
    """A model's size, its scores on `split`, and how far it is there from `reference`.

    `relearnt` says that the job trains it anew, so that the reference's skill picks no metric.
    """
    return _measure(model, split, reference, device, Span(reporter, "scoring", end=1), relearnt)


def weight_sparsity(model: Model) -> float:
    weights = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    zeros = sum(weight.numel() - int(weight.count_nonzero()) for weight in weights)
    return zeros / max(1, sum(weight.numel() for weight in weights))


def _measure(
    model: Model,
    split: Split | None,
    reference: Model | None,
    device: torch.device,
    span: Span,
    relearnt: bool = False,
) -> Measures:
    def evaluated(each: Model, split: Split) -> Predictions:
        found = evaluation_of(each, split, device, span, reference)
        usual = found.metrics[Scorer(split).headline.name]
        return replace(found, metric=usual) if relearnt else found

    fields: dict[str, Any] = {}
    if split is not None:
        ours = evaluated(model, split)
        fields = {"split": split.name, "images": split.count, **_scores(ours, split)}
        if reference is not None:
            fields |= _changes(evaluated(reference, split), ours)
    return Measures(
        macs=count_macs(model),
        params=count_params(model),
        length=model.card.dims.get("sequence"),
        sparsity=weight_sparsity(model),
        **fields,
    )


def _scores(evaluation: Predictions, split: Split) -> dict[str, Any]:
    headline, counted = evaluation.metric, [m for m in evaluation.metrics.values() if m.counted]
    scores = {metric.name: score for metric in counted if math.isfinite(score := metric.score)}
    fields: dict[str, Any] = {"metrics": scores}
    if headline.name in scores:
        fields |= {"metric": headline.name, "score": scores[headline.name]}
        fields |= {
            "against_input": evaluation.against_input,
            "interval": _finite(headline.interval()),
            "at_chance": not evaluation.against_input and headline.at_chance,
        }
    # The free metric may be of the same class, but its labels are no real ones.
    for metric in (m for m in reversed(counted) if split.labelled and m.name != "agreement"):
        loss = (
            {"loss": metric.loss} if metric.loss is not None and math.isfinite(metric.loss) else {}
        )
        fields |= metric.details() | loss
    return fields


def _changes(before: Predictions, after: Predictions) -> dict[str, Any]:
    fields: dict[str, Any] = {"output_error": 1 - after.fidelity.score}
    if after.expected_drop is not None and math.isfinite(after.expected_drop):
        fields["expected_drop"] = after.expected_drop
    if after.answers is not None:
        same = torch.as_tensor(after.answers == before.answers)
        fields["agreement"] = int(same.sum()) / same.numel()
    was, now = before.metric, after.metric
    comparable = not (after.against_input and metric_info(now.name).relative)
    if was is not now and now.counted and comparable and math.isfinite(drop := was.drop(now)):
        fields |= {"drop": drop, "drop_interval": _finite(was.drop_interval(now, 0.95))}
    return fields


def _finite(interval: tuple[float, float]) -> tuple[float, float] | None:
    return interval if math.isfinite(sum(interval)) else None
