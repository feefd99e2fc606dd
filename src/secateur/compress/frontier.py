"""The trials that a search hands over, as a user sees them."""

import numpy as np

from secateur.compress.builder import STRUCTURE_KINDS
from secateur.compress.meter import Meter
from secateur.compress.strategies import Strategy
from secateur.spec.compression import Candidate
from secateur.spec.trials import Trial

_MOST_MODELS = 5  # besides the best, since each is written in every format and held in memory


def frontier(strategy: Strategy) -> list[Trial]:
    """The best trial, and an even choice of those that none beats in both speed and drop."""
    scored = [(t.shares["latency"], t.scored.drop, t) for t in strategy.trials if t.scored]
    scored = [row for row in scored if strategy.allows(row[2])]
    unbeaten, least = [], np.inf
    for _, drop, trial in sorted(scored, key=lambda row: row[:2]):
        if drop < least and trial is not strategy.best:
            unbeaten.append(trial)
        least = min(least, drop)
    places = np.linspace(0, len(unbeaten) - 1, min(len(unbeaten), _MOST_MODELS)).round()
    return [unbeaten[int(place)] for place in places] + [*filter(None, [strategy.best])]


def recipe(trial: Trial) -> tuple[str, ...]:
    names = (
        (STRUCTURE_KINDS.get(step["type"], step["type"]), step.get("during", {}).get("type"))
        for step in trial.plan
    )
    return tuple(name for pair in names for name in pair if name)


def candidate(trial: Trial, meter: Meter) -> Candidate:
    assert trial.scored
    shares = trial.shares
    return Candidate(
        recipe=recipe(trial),
        plan=list(trial.plan),
        macs=round(shares["macs"] * meter.counts["macs"]),
        params=round(shares["params"] * meter.counts["params"]),
        latency_ms=shares["latency"] * meter.dense_ms,
        speedup=1 / shares["latency"],
        divergence=trial.divergence,
        **dict(trial.scored),
    )
