"""Asking the strategy for a move while others are under way. It knows only of finished trials."""

from collections.abc import Sequence

from secateur.compress.strategies import Move, SearchProblem, strategy_for
from secateur.spec.trials import Design, Trial, TrialLog


def unbuilt(design: Design, log: TrialLog) -> Trial:
    """Stands in a log for a trial that failed or is under way, so that it is not asked again."""
    return Trial(asked=design, design=design, shares=log.trials[0].shares)


def next_move(
    problem: SearchProblem, log: TrialLog, under_way: Sequence[Move], left: float
) -> Move | None:
    """What the strategy would do if all those moves failed.

    Whoever finishes a trial asks next, so the move that its outcome calls for never waits.
    """
    trials = (*log.trials, *(unbuilt(move.design, log) for move in under_way))
    move = strategy_for(problem, log.model_copy(update={"trials": trials})).next(left)
    # A move that rests on that supposition is not worth running over for.
    if under_way and left <= 0 and move != strategy_for(problem, log).next(left):
        return None
    return move
