"""Reading two meters in turns, so that other load weighs on both alike. It needs no torch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secateur.settings import read_settings
from secateur.spec.speed import Comparison, Metric

Meter = Callable[[], float]
"""Gives the cost of one call of one model."""


@dataclass(frozen=True)
class TimingPolicy:
    """How long two models are timed for."""

    rounds: dict[Metric, int]
    """The fewest rounds."""
    error: float
    """The relative error of the ratio at which timing may stop."""
    patience: float
    """The most time that it may take to get there, as a multiple of `timing_seconds`."""


ROUGH = TimingPolicy({"latency": 7, "energy": 1}, 0.015, 0.25)
"""For one of many samples, whose errors average out."""
FINE = TimingPolicy({"latency": 15, "energy": 5}, 0.007, 1)
THOROUGH = TimingPolicy({"latency": 45, "energy": 15}, 0.007, 4)
"""For when `FINE` was too noisy."""


def take_turns(meters: Sequence[Meter], metric: Metric, policy: TimingPolicy) -> Comparison:
    """Read both meters in rounds, until their ratio is sure or the time is up."""
    seconds, start = policy.patience * read_settings().timing_seconds, time.perf_counter()
    rounds: list[list[float]] = []
    while True:
        rounds += [[meter() for meter in meters] for _ in range(policy.rounds[metric])]
        comparison, spent = summarise(rounds, metric), time.perf_counter() - start
        # A few milliseconds may all fall within one burst of someone else's work.
        if spent >= seconds or (comparison.error <= policy.error and spent >= seconds / 20):
            return comparison


def summarise(rounds: Sequence[Sequence[float]], metric: Metric) -> Comparison:
    costs = np.array(rounds)  # (rounds, 2)
    low, middle, high = np.percentile([*costs.T, costs[:, 1] / costs[:, 0]], [25, 50, 75], axis=1)
    before, _, ratio = middle
    before_spread, after_spread, spread = high - low
    return Comparison(
        metric=metric,
        before=before,
        after=before * ratio,
        before_spread=before_spread,
        after_spread=after_spread,
        ratio=ratio,
        # A median's standard error is 1.253 deviations over √n; quartiles are 1.349 apart.
        error=1.96 * 1.253 / 1.349 * spread / ratio / len(costs) ** 0.5,
        rounds=len(costs),
    )
