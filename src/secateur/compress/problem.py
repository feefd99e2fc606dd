"""Putting a `compress` step to its strategy: what is allowed, and how long things take."""

from math import inf

from secateur.compress.cuts import LADDERS
from secateur.compress.cuts.base import REFINING_PASSES, CutContext
from secateur.compress.judge import Judge
from secateur.compress.rounding import rounding_macs, roundings
from secateur.compress.strategies import SearchProblem
from secateur.cost.macs import count_macs
from secateur.prune.resolution import may_crop
from secateur.reconstruct.calibration import usual_passes
from secateur.reconstruct.reconstruction import reconstruction_macs

_FIRST_RECOVERY = 4096, 16_384  # samples: three epochs, within these


def problem_of(shared: CutContext, judge: Judge) -> SearchProblem:
    dense, step, meter, images = shared.dense, shared.step, shared.meter, shared.images
    kinds = tuple(kind for kind in LADDERS if kind not in step.ruled_out)
    macs: dict[str, float] = {kind: LADDERS[kind].work(dense, images) for kind in kinds}
    refining, hasty = (reconstruction_macs(dense, images, n) for n in (REFINING_PASSES, 0))
    macs |= {"refined": refining - hasty, "rounding": rounding_macs(shared)}
    pace = shared.seconds_per_sample
    work = {name: amount * pace / max(1, count_macs(dense)) for name, amount in macs.items()}
    work["judging"] = judge.samples * pace + 3 * meter.seconds
    most = inf if step.epochs is None else step.epochs * shared.learnable
    least, usual = _FIRST_RECOVERY
    # A pass of the teacher, and a forward and a backward pass of half its size.
    work["recovery"] = 2.5 * least * pace
    return SearchProblem(
        seconds=60 * step.minutes,
        kinds=kinds,
        roundings=roundings(shared),
        limits=meter.limits if step.budget else {},
        measured=meter.timed and step.budget is not None,
        max_drop=step.max_drop,
        confident=step.confidence is not None,
        judged=judge.split.count,
        may_crop=step.crop and may_crop(dense),
        refines=usual_passes(dense) > 0,
        first_recovery=int(min(most, usual, max(least, 3 * shared.learnable))),
        most_recovery=most,
        work=work,
    )
