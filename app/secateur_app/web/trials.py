"""A search's trials as the rows of a table, while it runs and after it has ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from secateur.report.figures import duration, percent, times
from secateur.spec.base import Plan
from secateur.spec.compression import Candidate, Compress, CompressResult
from secateur.spec.jobs import Job, Outcome
from secateur.spec.metrics import describe_drop, metric_info
from secateur.spec.trials import Trial, TrialLog

_COSTS = {"macs": "MACs", "size": "size"}


@dataclass(frozen=True)
class TrialRow:
    number: int
    recipe: str
    plan: Plan
    """From the job's input model. Empty where it was not built, or is that model."""
    speedup: float
    drop: float | None
    interval: tuple[float, float] | None
    size: float | None = None
    """The share of the file's size that remains, where the search goes by that."""
    words: dict[str, str] = field(default_factory=dict)
    """Its figures as people read them."""
    left: tuple[str, ...] = ()
    """The share of each cost that remains."""
    changes: tuple[str, ...] = ()
    remark: str = ""
    """Why it has no score."""
    warning: str = ""
    chosen: bool = False
    model: str | None = None


@dataclass(frozen=True)
class Search:
    step: int
    metric: str
    in_percent: bool
    """Whether drops are written in hundredths."""
    unit: str
    samples: str
    max_drop: float | None
    rows: list[TrialRow]


def searches(job: Job, logs: dict[int, TrialLog], outcome: Outcome | None) -> Iterator[Search]:
    """One for each `compress` step that has begun. `logs` are by the steps' places."""
    earlier: list[dict[str, Any]] = []
    for index, step in enumerate(job.steps):
        result = outcome.steps[index] if outcome else None
        if isinstance(step, Compress):
            assert result is None or isinstance(result, CompressResult)
            log = (result.log if result else None) or logs.get(index)
            if log or result:
                fallback = outcome.after.metric if outcome else job.metric
                yield _Table(step, log or TrialLog(), result, fallback, tuple(earlier)).at(index)
        if step.changes_model:
            earlier += [step.plain()] if result is None or result.plan is None else result.plan


@dataclass(frozen=True)
class _Table:
    step: Compress
    log: TrialLog
    """Empty where a search left only its candidates, as in earlier releases."""
    result: CompressResult | None
    job_metric: str | None
    earlier: Plan
    """The steps that made the search's input."""

    @property
    def metric(self) -> str:
        return self.log.metric or self.job_metric or "top1"

    def at(self, index: int) -> Search:
        log, result, info = self.log, self.result, metric_info(self.metric)
        count, split = (result.images, result.split) if result else (log.samples, log.split)
        return Search(
            step=index,
            metric=info.label + ", against the input model" * log.against_input,
            in_percent=info.share or info.relative,
            unit="%" if info.relative else "points" * info.share,
            samples=f"{count:,} samples of {split}" if count else "samples",
            max_drop=self.step.max_drop,
            rows=[self._worded(row) for row in self._rows()],
        )

    def _rows(self) -> Iterator[TrialRow]:
        tried = self.result.tried if self.result else ()
        if not self.log.trials:
            for number, candidate in enumerate(tried):
                yield self._as_delivered(_of_candidate(number, candidate), candidate)
        # The others were abandoned, or came to an earlier one's plan.
        measured = (each for each in self.log.trials if each.stages or each.divergence is not None)
        for number, trial in enumerate(measured):
            row = _of_trial(number, trial)
            same = (each for each in tried if trial.scored and tuple(each.plan) == trial.plan)
            yield self._as_delivered(row, found) if (found := next(same, None)) else row

    def _as_delivered(self, row: TrialRow, candidate: Candidate) -> TrialRow:
        """With what only the end of the search settles: the choice, its last timing, the files."""
        assert self.result

        def is_it(other: Candidate) -> bool:
            return other.model_copy(update={"model": candidate.model}) == candidate

        model = next((each.model for each in self.result.frontier if is_it(each)), None)
        chosen = is_it(self.result.chosen)
        return replace(row, speedup=candidate.speedup, chosen=chosen, model=model)

    def _worded(self, row: TrialRow) -> TrialRow:
        words = {**row.words, "speedup": times(row.speedup)}
        if row.drop is not None and row.interval:
            low, high = (describe_drop(self.metric, bound) for bound in row.interval)
            words["drop"] = describe_drop(self.metric, row.drop)
            words["interval"] = f"{low.removesuffix(' points')} to {high}"
        plan = row.plan and self.earlier + row.plan
        return replace(row, words=words, plan=plan, warning=self._warning(row.drop or 0))

    def _warning(self, drop: float) -> str:
        info, limit = metric_info(self.metric), self.step.max_drop
        large = info.large_unlabelled if self.log.against_input else info.large
        if drop > max(large, limit or 0):
            return "a large loss"
        return "loses too much" if limit is not None and drop > limit else ""


def _of_trial(number: int, trial: Trial) -> TrialRow:
    design, scored, built = trial.design, trial.scored, trial.divergence is not None
    kinds = [*design.levels, *["distill"] * bool(design.recovery), design.rounding]
    if not any(kinds):  # a language model's search has no designs
        kinds = [step["type"] for step in trial.plan]
    left = (
        f"{percent(trial.shares[u])} of the {n}" for u, n in _COSTS.items() if u in trial.shares
    )
    return TrialRow(
        number=number,
        recipe=_recipe(*kinds),
        plan=trial.plan if built else (),
        speedup=1 / trial.shares["latency"],
        drop=scored.drop if scored else None,
        interval=scored.interval if scored else None,
        words={"seconds": duration(trial.seconds)} if trial.seconds else {},
        size=trial.shares.get("size"),
        left=tuple(left),
        changes=tuple(f"{kind}: {change}" for kind, change in trial.changes.items()),
        remark="" if scored else "not scored" if built else "only timed",
    )


def _of_candidate(number: int, each: Candidate) -> TrialRow:
    plan = tuple(each.plan)
    return TrialRow(number, _recipe(*each.recipe), plan, each.speedup, each.drop, each.interval)


def _recipe(*kinds: str | None) -> str:
    return " + ".join(filter(None, kinds)) or "the input model"
