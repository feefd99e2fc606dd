"""Making an edited model behave as the dense one does."""

from secateur.channels.analysis import analyse
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.reconstruct.block_reconstruction import reconstruct_blocks
from secateur.reconstruct.bn_recalibration import recalibrate_batch_norms
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.refit import refit
from secateur.span import Span
from secateur.spec.events import Reporter


def reconstruct(
    student: Model,
    teacher: Model,
    correspondence: Correspondence,
    calibration: Calibration,
    passes: int,
    reporter: Reporter,
) -> None:
    """Repair `student` in place: layer by layer, then block by block, then its batch norms."""
    problem = student, teacher, correspondence, analyse(student).readers, calibration
    with reusing_memory():
        refit(*problem, Span(reporter, "refitting", 0, 0.4).report)
        reconstruct_blocks(*problem, passes, Span(reporter, "refining", 0.4, 0.96).report)
        progress = Span(reporter, "recalibrating norms", 0.96, 1).report
        recalibrate_batch_norms(student, calibration.fewer(0.25), progress)
