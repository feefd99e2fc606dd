"""Comparing two models on a target. They take turns, so that other load weighs on both alike."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from secateur.cost.energy import millijoules, open_counter
from secateur.cost.latency import Stopwatch
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.runtimes import runtime_of
from secateur.runtimes.base import Call
from secateur.settings import read_settings
from secateur.spec.events import Reporter
from secateur.spec.speed import Comparison, Metric, Target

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


class Bench:
    """A job's measurements. It keeps the model that others are compared with loaded."""

    def __init__(self, target: Target | None = None, reporter: Reporter | None = None) -> None:
        self.target, self._reporter = target or Target(), reporter or Reporter()
        self.runtime = runtime_of(self.target)
        self._reference: tuple[Model, bool, Call] | None = None
        self._latest: dict[Metric, tuple[Model, Model, Comparison]] = {}

    def check(self, metrics: Collection[Metric]) -> None:
        """Refuse a target or a meter that this machine lacks."""
        if metrics:
            self.runtime.check()
        if "energy" in metrics:
            with open_counter(self.target):
                pass

    def compare(
        self, before: Model, after: Model, metric: Metric, policy: TimingPolicy = FINE
    ) -> Comparison:
        self._reporter.progress("measuring", 0)
        rough = policy is ROUGH
        if self._reference is None or self._reference[:2] not in ((before, rough), (before, False)):
            self._reference = before, rough, self.load(before, rough=rough)
        calls = self._reference[2], self.load(after, rough=rough)
        with (
            self._reporter.timing(),
            self.runtime.timing(),
            _meters(calls, metric, self.target) as meters,
        ):
            comparison = take_turns(meters, metric, policy)
        if not rough:
            self._latest[metric] = before, after, comparison
        return comparison

    def load(self, model: Model, *, rough: bool = False) -> Call:
        """The model's deployed file, ready to time. `rough` skips the check of its outputs."""
        inputs = examples(model.card, self.target.batch)
        if rough:
            with suppress(Exception):  # a quick file that does not load: the checked one may
                return self.runtime.load(self.runtime.compile(model, checked=False), inputs)
        return self.runtime.load(self.runtime.compile(model, checked=True), inputs)

    def recall(self, before: Model, after: Model, metric: Metric) -> Comparison:
        """The measurement that has just decided a budget, or else a new one."""
        known = self._latest.get(metric)
        if known and known[0] is before and known[1] is after:
            return known[2]
        return self.compare(before, after, metric)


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


@contextmanager
def _meters(calls: Sequence[Call], metric: Metric, target: Target) -> Iterator[list[Meter]]:
    if metric == "latency":
        yield [Stopwatch(call, target) for call in calls]
    else:
        with open_counter(target) as counter:
            window = read_settings().energy_seconds
            yield [partial(millijoules, counter, window, call) for call in calls]
