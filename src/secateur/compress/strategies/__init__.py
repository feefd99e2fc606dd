"""What to try next, from the log and the time that is left. No model is seen here."""

from secateur.compress.strategies.base import Move, SearchProblem, Strategy
from secateur.compress.strategies.budget import WithinBudget
from secateur.compress.strategies.max_drop import WithinDrop
from secateur.spec.trials import TrialLog

__all__ = ["Move", "SearchProblem", "Strategy", "strategy_for"]


def strategy_for(problem: SearchProblem, log: TrialLog) -> Strategy:
    return (WithinBudget if problem.max_drop is None else WithinDrop)(problem, log)
