"""The metrics that can be named, and how each is read."""

from dataclasses import dataclass
from typing import Annotated

from secateur.spec.base import one_of


@dataclass(frozen=True)
class MetricInfo:
    label: str
    """What a report calls it."""
    share: bool = True
    """Whether it is shown as a percentage, and its drop in points."""
    relative: bool = False
    """Whether its drop is the relative rise of an error, and not a difference."""
    lower_is_better: bool = False
    reserved: bool = True
    """False where a user's function of the same name may be shown and read in this way too."""
    large: float = 0.05
    """The drop on labels that a verdict warns of."""
    large_unlabelled: float = 0.05
    """The same against the input model, where a change among near ties counts as a loss too.

    A `relative` metric has no drop there, and this limits the `output_error`.
    """


METRICS = {
    "top1": MetricInfo("Top-1 accuracy"),
    "top5": MetricInfo("Top-5 accuracy"),
    "balanced_accuracy": MetricInfo("Balanced accuracy"),
    "f1": MetricInfo("F1", large_unlabelled=0.15),
    "auroc": MetricInfo("AUROC"),
    "map": MetricInfo("mAP"),
    "miou": MetricInfo("mIoU", large_unlabelled=0.2),
    "ap": MetricInfo("AP", large_unlabelled=0.35),
    "ap50": MetricInfo("AP50", large_unlabelled=0.25),
    "r2": MetricInfo("R²", share=False),  # it has no lower bound
    "mae": MetricInfo(
        "MAE", share=False, relative=True, lower_is_better=True, large=0.25, large_unlabelled=0.22
    ),
    "psnr": MetricInfo("PSNR", share=False, relative=True, large=0.25, large_unlabelled=0.12),
    "cosine": MetricInfo("Cosine"),
    "neighbours": MetricInfo("Neighbours kept", large_unlabelled=0.25),
    "neighbours_old_index": MetricInfo("Neighbours kept in the old index", large_unlabelled=0.25),
    "ndcg": MetricInfo("nDCG@10"),
    "mrr": MetricInfo("MRR@10"),
    "recall": MetricInfo("Recall", reserved=False),
    "ndcg_old_index": MetricInfo("nDCG@10 in the old index"),
    "entity_f1": MetricInfo("Entity F1", large_unlabelled=0.15),
    "answer_f1": MetricInfo("Answer F1", large_unlabelled=0.15),
    "exact_match": MetricInfo("Exact match", large_unlabelled=0.25),
    "knn": MetricInfo("Nearest-neighbour accuracy"),
    "spearman": MetricInfo("Spearman"),
    "perplexity": MetricInfo(
        "Perplexity", share=False, relative=True, lower_is_better=True, large=0.25
    ),
    "token_accuracy": MetricInfo("Token accuracy"),
    "kl": MetricInfo("KL divergence", share=False, lower_is_better=True, large=0.25),
    "agreement": MetricInfo("Same answers", large_unlabelled=0.25),
    "fidelity": MetricInfo("Fidelity", large_unlabelled=0.3),
}

MetricName = Annotated[str, *one_of(METRICS)]


def metric_info(name: str | None) -> MetricInfo:
    """Any other name is that of a user's function, or of a task's own score."""
    return METRICS.get(name or "") or MetricInfo(name or "Score", share=False)


def describe_drop(metric: str | None, drop: float) -> str:
    """In the units of a verdict's headline."""
    info = metric_info(metric)
    if info.relative:
        return f"{100 * drop:z.1f}%"
    return f"{100 * drop:z.1f} points" if info.share else f"{drop:.3g}"
