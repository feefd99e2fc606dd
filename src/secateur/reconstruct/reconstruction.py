"""Making an edited model behave as the dense one does."""

import torch

from secateur.channels.analysis import analyse
from secateur.cost.macs import count_macs, node_macs
from secateur.evaluation.inference import full_precision
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.reconstruct.block_reconstruction import reconstruct_blocks
from secateur.reconstruct.bn_recalibration import recalibrate_batch_norms
from secateur.reconstruct.calibration import Calibration, usual_passes
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.refit import refit
from secateur.reconstruct.regression import regression_macs
from secateur.span import Span
from secateur.spec.events import Reporter

_NORM_IMAGES = 64


@torch.no_grad()
def reconstruct(
    student: Model,
    teacher: Model,
    correspondence: Correspondence,
    calibration: Calibration,
    passes: int | None,
    reporter: Reporter,
) -> None:
    """Repair `student` in place: layer by layer, then block by block, then its batch norms."""
    passes = usual_passes(teacher) if passes is None else passes
    problem = student, teacher, correspondence, analyse(student).readers, calibration
    with reusing_memory(), full_precision():
        refitted = 0.96 / (1 + 0.7 * passes)
        refit(*problem, Span(reporter, "refitting", 0, refitted).report)
        reconstruct_blocks(*problem, passes, Span(reporter, "refining", refitted, 0.96).report)
        progress = Span(reporter, "recalibrating norms", 0.96, 1).report
        recalibrate_batch_norms(student, calibration.at_most(_NORM_IMAGES), progress)


def reconstruction_macs(teacher: Model, images: int, passes: int) -> float:
    """About the work that `reconstruct` does, for a search that has to size it to its time."""
    # Both models run once for the refit and once more for the blocks, whose passes go backward too.
    runs = 2.5 * images + (2 + 4.5 * passes) * images * bool(passes) + min(images, _NORM_IMAGES)
    return runs * count_macs(teacher) + solver_macs(teacher, images)


def solver_macs(model: Model, images: int) -> float:
    """About the work of one least-squares problem for each layer."""
    total = 0.0
    for name, macs in node_macs(model).items():
        node = model.graph.by_name[name]
        if (weight := model.shapes[node.args.get("weight")]) is not None:
            groups, rows = node.args.get("groups", 1), images * macs / weight.numel()
            total += regression_macs(groups, len(weight) // groups, weight[0].numel(), rows)
    return total
