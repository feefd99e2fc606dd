"""The `profile` step: what each choice of widths costs on the target, measured once and kept."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from secateur.channels.analysis import Channels
from secateur.channels.costs import Cost
from secateur.channels.labels import Axis
from secateur.channels.sampler import Sampler, parse_name
from secateur.context import Context
from secateur.cost.bench import ROUGH
from secateur.cost.fitting import CostModel, CostSamples
from secateur.cost.macs import count_macs, count_params
from secateur.cost.work import Work, itemise
from secateur.formats.fingerprint import shape_key
from secateur.model.graph import Node, Stored, Value
from secateur.model.module import Model
from secateur.settings import read_settings
from secateur.spec.base import Record
from secateur.spec.errors import InvalidRequestError
from secateur.spec.profiling import (
    LEAST_SAMPLES,
    Fit,
    Prediction,
    Profile,
    ProfileResult,
    Sample,
    Source,
)
from secateur.spec.pruning import Align
from secateur.spec.speed import Metric

Kept = TypeVar("Kept", bound=Record)

_FORMAT = 1
_FOREIGN_ALIGN = 8  # for a target that cannot be asked
_PATIENCE_SECONDS = 240  # of a profile that nobody asked for by name
_DENSE = 1e12  # a `Cost` counts in whole numbers


class Alignment(Record):
    align: int


class Profiled(Record):
    costs: CostModel
    samples: tuple[Sample, ...]
    fit: Fit | None
    """None where the model has no width to vary."""


def profile(model: Model, step: Profile, context: Context) -> tuple[Model, ProfileResult]:
    profiler = Profiler(model, context, refresh=step.refresh)
    if step.export:
        align = _FOREIGN_ALIGN if step.align == "auto" else step.align
        samples = tuple(profiler.export(align, step.samples))
        return model, ProfileResult(hardware=None, align=align, samples=samples, fits=())
    if step.supplied:
        hardware, align = None, _supplied_align(step)
        made = [profiler.fit_readings(step, metric) for metric in step.supplied]
    else:
        hardware, align = context.bench.runtime.hardware, profiler.align(step.align)
        made = [profiler.measure(step.metric, align, step.samples)]
    fits = tuple(each.fit for each in made if each.fit)
    if not fits:
        raise InvalidRequestError(
            f"the samples all have the same widths at an alignment of {align}; lower `align`, or "
            "see in an `analyze` step what is frozen"
        )
    for fit in fits:
        context.reporter.log(
            f"{fit.metric} is predicted to {fit.error:.1%} on unseen widths; "
            f"from MACs, to {fit.macs_error:.1%}"
        )
    return model, ProfileResult(hardware=hardware, align=align, samples=made[0].samples, fits=fits)


class Profiler:
    """What is known of one model's costs: from supplied readings, the cache, or the bench."""

    def __init__(self, model: Model, context: Context, *, refresh: bool = False) -> None:
        self._model, self._context, self._refresh = model, context, refresh

    def align(self, asked: Align | None, *, measured: bool = True) -> int:
        """A step's `align` as a number. `measured` says whether its budget calls for `auto`."""
        if isinstance(asked, int):
            return asked
        if asked is None and not measured:
            return 1
        if self._context.readings:
            return _supplied_align(self._context.readings)
        if self._context.bench.target.from_config:
            return _FOREIGN_ALIGN
        if kept := self._recall("align", Alignment):
            return kept.align
        bench = self._context.bench
        align = self._sampler.liked_alignment(
            lambda one, other: bench.compare(one, other, "latency", ROUGH).ratio
        )
        self._context.reporter.log(f"the target likes widths that are multiples of {align}")
        return self._keep("align", Alignment(align=align)).align

    @cached_property
    def supplied(self) -> dict[Metric, CostModel]:
        """The fits of the readings that an earlier step of the job was given."""
        if (step := self._context.readings) is None:
            return {}
        return {metric: self.fit_readings(step, metric).costs for metric in step.supplied}

    def costs(self, metric: Metric, align: int) -> CostModel:
        if self._context.bench.target.from_config:  # which cannot load the samples' random widths
            return self.supplied.get(metric, CostModel())
        return self.supplied.get(metric) or self.measure(metric, align).costs

    def measure(self, metric: Metric, align: int, count: int | None = None) -> Profiled:
        """With no `count`, whatever profile is kept, or as many samples as patience allows."""
        what = f"{metric} {align}"
        if (kept := self._recall(what, Profiled)) and len(kept.samples) >= (count or 0):
            fit = kept.fit and kept.fit.model_copy(update={"source": "kept"})
            return kept.model_copy(update={"fit": fit})
        self._context.reporter.log(f"profiling {metric} on models of random widths")
        return self._keep(what, self._fit(metric, self._readings(metric, align, count), "measured"))

    def fit_readings(self, step: Profile, metric: Metric) -> Profiled:
        """Readings are of the job's input model. Their fit also prices what is made from it."""
        sampler = Sampler(self._context.source)
        rows = ((name, sampler.named(name), cost) for name, cost in step.table(metric))
        return self._fit(metric, rows, "supplied")

    def export(self, align: int, count: int) -> Iterator[Sample]:
        for index in range(count):
            name, model = self._sampler.sample(align, index)
            self._context.reporter.offer(index, model)
            self._context.reporter.progress("exporting samples", (index + 1) / count)
            yield _describe(name, model)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._model)

    def _readings(
        self, metric: Metric, align: int, count: int | None
    ) -> Iterator[tuple[str, Model, float]]:
        """Each sample is measured beside the full model, which cancels the machine's drift."""
        bench, deadline = self._context.bench, time.monotonic() + _PATIENCE_SECONDS
        name, dense = self._sampler.sample(align, 0)
        full = bench.compare(self._model, dense, metric, ROUGH).before
        yield name, dense, full
        for index in range(1, count or Profile().samples):
            name, model = self._sampler.sample(align, index)
            yield name, model, full * bench.compare(self._model, model, metric, ROUGH).ratio
            if count:
                self._context.reporter.progress("profiling", (index + 1) / count)
            elif index >= LEAST_SAMPLES and time.monotonic() > deadline:
                return

    def _fit(
        self, metric: Metric, rows: Iterable[tuple[str, Model, float]], source: Source
    ) -> Profiled:
        # The samples' weights, which may be large, are let go one by one.
        read = [(_describe(name, model), [*itemise(model)], cost) for name, model, cost in rows]
        samples, work, costs = zip(*read, strict=True)
        measured = CostSamples(work, costs)
        model, fit = measured.fit(), None
        if measured.varied:
            ours, theirs = (
                measured.predict_unseen(),
                measured.predict_from([s.macs for s in samples]),
            )
            fit = Fit(
                metric=metric,
                source=source,
                dense=model(self._model),
                error=np.abs(ours / measured.costs - 1).mean(),
                macs_error=np.abs(theirs / measured.costs - 1).mean(),
                predictions=tuple(
                    Prediction(sample=s.name, cost=cost, predicted=a, predicted_from_macs=b)
                    for s, cost, a, b in zip(samples, costs, ours, theirs, strict=True)
                ),
            )
        return Profiled(costs=model, samples=samples, fit=fit)

    def _path(self, what: str) -> Path:
        runtime = self._context.bench.runtime
        key = _FORMAT, what, shape_key(self._model), runtime.target, runtime.hardware
        name = hashlib.sha256(f"{key} {runtime.name}".encode()).hexdigest()[:32]
        return read_settings().cache_root / "profiles" / f"{name}.json"

    def _recall(self, what: str, kind: type[Kept]) -> Kept | None:
        with suppress(OSError, ValueError):
            return None if self._refresh else kind.model_validate_json(self._path(what).read_text())
        return None

    def _keep(self, what: str, record: Kept) -> Kept:
        """Whole or not at all. Without a cache, the next job just measures again."""
        path = self._path(what)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as folder:
                (draft := Path(folder, path.name)).write_text(record.model_dump_json())
                draft.replace(path)
        return record


def polynomial(costs: CostModel, channels: Channels) -> Cost:
    """The cost model as a function of the groups' sizes."""
    priced = [(costs.price(work), _axes(channels, work)) for work in itemise(channels.model)]
    scale = _DENSE / (sum(price for price, _ in priced) or 1)
    return Cost(channels, [(round(price * scale), axes) for price, axes in priced])


def _axes(channels: Channels, work: Work) -> list[Axis]:
    axes: Any = ()
    match work.grows_with:
        case Node(name):
            axes = channels.work.get(name, ())
        case Stored(name):
            axes = channels.stored[name]
        case Value(name, item):
            axes = channels.values[name] if item is None else channels.values[name][item]
    return [axis for axis in axes if channels.unit[axis].any()]


def _describe(name: str, model: Model) -> Sample:
    return Sample(name=name, macs=count_macs(model), params=count_params(model))


def _supplied_align(step: Profile) -> int:
    assert step.readings
    return parse_name(step.readings[0].sample)[1]
