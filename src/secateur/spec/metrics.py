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


METRICS = {
    "top1": MetricInfo("Top-1 accuracy"),
    "top5": MetricInfo("Top-5 accuracy"),
    "balanced_accuracy": MetricInfo("Balanced accuracy"),
    "f1": MetricInfo("F1"),
    "auroc": MetricInfo("AUROC"),
    "map": MetricInfo("mAP"),
    "miou": MetricInfo("mIoU"),
    "ap": MetricInfo("AP"),
    "ap50": MetricInfo("AP50"),
    "r2": MetricInfo("R²"),
    "mae": MetricInfo("MAE", share=False, relative=True, lower_is_better=True),
    "psnr": MetricInfo("PSNR", share=False, relative=True),
    "cosine": MetricInfo("Cosine"),
    "knn": MetricInfo("Nearest-neighbour accuracy"),
    "spearman": MetricInfo("Spearman"),
    "agreement": MetricInfo("Same answers"),
    "fidelity": MetricInfo("Fidelity"),
}

MetricName = Annotated[str, *one_of(METRICS)]


def metric_info(name: str | None) -> MetricInfo:
    """Any other name is that of a user's function, or of a task's own score."""
    return METRICS.get(name or "") or MetricInfo(name or "Score", share=False)
