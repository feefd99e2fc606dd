"""Making a model that has lost channels or ranks behave as the dense one does."""

from secateur.channels.analysis import Channels, Units
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.reconstruct.block_reconstruction import refine
from secateur.reconstruct.bn_recalibration import recalibrate_batch_norms
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.refit import refit
from secateur.span import Span


def repair(
    model: Model,
    channels: Channels,
    removed: Units,
    calibration: Calibration,
    passes: int,
    span: Span,
) -> None:
    """In place. `channels` describes the dense model, and `removed` is what `model` lacks."""
    with reusing_memory():
        refit(model, channels, removed, calibration, Span(span, "refitting", 0, 0.4).report)
        progress = Span(span, "refining", 0.4, 0.96).report
        refine(model, channels, removed, calibration, passes, progress)
        recalibrate_batch_norms(
            model, calibration.fewer(0.25), Span(span, "rebasing norms", 0.96, 1).report
        )
