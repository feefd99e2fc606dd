"""Comparing two models on a target."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from secateur.cost.energy import millijoules, open_counter
from secateur.cost.latency import Stopwatch
from secateur.cost.turns import FINE, ROUGH, THOROUGH, Meter, TimingPolicy, summarise, take_turns
from secateur.formats.fingerprint import shape_key
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.runtimes import runtime_of
from secateur.runtimes.base import Call
from secateur.settings import read_settings
from secateur.spec.events import Reporter
from secateur.spec.speed import Comparison, Metric, Target

__all__ = ["FINE", "ROUGH", "THOROUGH", "Bench", "summarise"]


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
        recalled = known and known[0] is before and known[1] is after
        reading = known[2] if known and recalled else self.compare(before, after, metric)
        return as_level(reading) if cost_alike(before, after) else reading


def cost_alike(before: Model, after: Model) -> bool:
    """Whether they differ in their weights' values at most."""
    floats = before.quantization is None and after.quantization is None
    return floats and shape_key(before) == shape_key(after)


def as_level(reading: Comparison) -> Comparison:
    """For two models that cost alike, between which any difference is noise."""
    return reading.model_copy(update={"ratio": 1.0, "after": reading.before})


@contextmanager
def _meters(calls: Sequence[Call], metric: Metric, target: Target) -> Iterator[list[Meter]]:
    if metric == "latency":
        yield [Stopwatch(call, target) for call in calls]
    else:
        with open_counter(target) as counter:
            window = read_settings().energy_seconds
            yield [partial(millijoules, counter, window, call) for call in calls]
