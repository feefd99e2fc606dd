"""What to try next, from the log and the time that is left. No model is seen here."""

from secateur.compress.strategies.base import Move, Problem, Strategy
from secateur.compress.strategies.budget import WithinBudget
from secateur.compress.strategies.max_drop import WithinDrop
from secateur.spec.trials import TrialLog

__all__ = ["Move", "Problem", "Strategy", "strategy_for"]


def strategy_for(problem: Problem, log: TrialLog) -> Strategy:
    return (WithinBudget if problem.max_drop is None else WithinDrop)(problem, log)
