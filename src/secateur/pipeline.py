"""Running a job's steps in order, with its measures before and after."""

import time
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from secateur.channels.columns import column_norms
from secateur.compress.judge import set_aside
from secateur.compress.step import compress
from secateur.condense.originals import condensed
from secateur.condense.step import check_condense, condense, headline, stand_in
from secateur.cost.bench import Bench
from secateur.data.dataset import Dataset
from secateur.data.feed import Feed
from secateur.data.saving import deliver_dataset
from secateur.decompose.decomposer import decompose
from secateur.model.export import deliver
from secateur.model.loading import load_model
from secateur.model.module import Model
from secateur.progress import Relay
from secateur.prune.inventory import analyze
from secateur.prune.masks import mask
from secateur.prune.profiles import profile
from secateur.prune.projection import column_counts, project
from secateur.prune.scope import analyse_scope
from secateur.prune.steps import prune
from secateur.quantize.int8 import as_delivered
from secateur.quantize.quantizer import quantize
from secateur.report import exhibits
from secateur.report.folder import write_report
from secateur.report.page import Report
from secateur.resume import State
from secateur.spec.base import StepSpec
from secateur.spec.compression import Compress
from secateur.spec.condensation import Condense, CondenseResult
from secateur.spec.errors import InvalidRequestError
from secateur.spec.evaluation import Evaluate, Measures
from secateur.spec.events import Event
from secateur.spec.exhibits import Exhibits
from secateur.spec.jobs import Job, Outcome, StepResult
from secateur.spec.projection import Project
from secateur.spec.pruning import Scope
from secateur.spec.speed import Speed
from secateur.timing import measure_speed, with_speed
from secateur.train.checks import preflight
from secateur.train.context import Context
from secateur.train.evaluation import evaluate, measure
from secateur.train.steps import distill, train

STEPS: dict[str, Callable[[Model, Any, Context], tuple[Model, Any]]] = {
    "evaluate": evaluate,
    "analyze": analyze,
    "prune": prune,
    "project": project,
    "mask": mask,
    "train": train,
    "distill": distill,
    "profile": profile,
    "decompose": decompose,
    "quantize": quantize,
    "compress": compress,
}

_UNTAUGHT = ("prune", "project", "decompose", "quantize")  # these leave random weights random

# What each result was compressed from, so that a later `distill` finds its teacher.
_ancestors: WeakKeyDictionary[Model, Model] = WeakKeyDictionary()


@dataclass(frozen=True)
class Result:
    """The model that a job made, and the evidence."""

    model: Model | None = field(repr=False)
    """None for a job that had none, and only condensed a dataset."""
    outcome: Outcome
    _report: Report = field(repr=False)
    models: tuple[Model, ...] = field(default=(), repr=False)
    """The frontier of a `compress` step, or the samples that `profile` exports, in order."""
    dataset: Dataset | None = None
    """What a `condense` step made."""

    @property
    def before(self) -> Measures:
        return self.outcome.before

    @property
    def after(self) -> Measures:
        return self.outcome.after

    @property
    def steps(self) -> tuple[StepResult, ...]:
        return self.outcome.steps

    @property
    def speed(self) -> Speed | None:
        return self.outcome.speed

    @property
    def notes(self) -> tuple[str, ...]:
        return self.outcome.notes

    def save(self, folder: str | PathLike[str], *, title: str | None = None) -> Path:
        """Write what the job made, `result.json` and `report.html`, and give the report's path."""
        files = deliver_dataset(self.dataset, Path(folder)) if self.dataset else {}
        outcome = self.outcome
        if self.model and self._report.job.changes_model:
            delivery = deliver(self.model, Path(folder))
            files |= delivery.files
            outcome = outcome.model_copy(update={"notes": self.notes + delivery.notes})
        return write_report(Path(folder), replace(self._report, title=title), outcome, files)


def run(
    steps: Iterable[Mapping[str, Any] | StepSpec],
    *,
    model: Model | None = None,
    dataset: Dataset | None = None,
    seed: int = 0,
    device: str = "auto",
    devices: int = 1,
    target: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Result:
    """Run `steps` in this process. The model and the dataset are left as they are.

    A step's `teacher` is a `Model`, or the path of a file that `load_model` reads on its own.
    """
    _check_type("model", model, Model, "secateur.capture(module, example) or secateur.load_model")
    _check_type("dataset", dataset, Dataset, "secateur.load_dataset")
    if isinstance(steps, Mapping | StepSpec | str):
        raise InvalidRequestError("steps: give a list of steps, even where there is only one")
    teachers: dict[str, Model] = {}
    job = Job.parse(
        {
            "steps": [_name_teacher(step, teachers) for step in steps],
            "seed": seed,
            "device": device,
            "devices": devices,
            "target": target or {},
        }
    )
    teachers |= {name: load_model(name) for name in job.teachers - teachers.keys()}
    ancestor = None if model is None else _ancestors.get(model)
    return execute(
        job, model=model, dataset=dataset, teachers=teachers, ancestor=ancestor, on_event=on_event
    )


def execute(
    job: Job,
    *,
    model: Model | None,
    dataset: Dataset | None,
    teachers: Mapping[str, Model] | None = None,
    ancestor: Model | None = None,
    on_event: Callable[[Event], None] | None = None,
    resume: Path | None = None,
) -> Result:
    """Run a job, or go on from a file that one of its `Snapshot` events saved.

    `ancestor` is the model that `model` was compressed from, if an earlier job made it.
    """
    job.check_inputs(has_model=model is not None, has_dataset=dataset is not None)
    source = stand_in(job, dataset) if model is None else deepcopy(model).cpu().eval()
    source.int8 = None
    feed = None if dataset is None else Feed(dataset, source.card, job.seed)
    source.card = feed.card if feed else source.card
    state = State.load(resume) if resume else State(source, ancestor)
    relay = Relay(job, state, on_event or (lambda _: None))
    context = Context(
        source=source,
        feed=feed,
        seed=job.seed,
        device=_choose_device(job.device),
        devices=job.devices,
        reporter=relay,
        teachers=teachers or {},
        bench=Bench(job.target, relay),
        unseen=set_aside(feed) if feed and any(map(_judges_a_drop, job.steps)) else None,
    )
    context.bench.check(job.meters)
    if not resume:
        for note in feed.notes if feed else ():
            relay.warn(note)
        _check_steps(job, context)
        preflight(job, replace(context, ancestor=ancestor))
    if state.before is None and job.changes_model:
        state.before = _measure(source, context)

    for index, step in list(enumerate(job.steps))[len(state.results) :]:
        relay.start_step(index)
        readings = job.readings_before(index)
        own = replace(context, ancestor=state.ancestor, readings=readings)
        if feed and state.tiles is not None:
            own = replace(own, feed=Feed(condensed(feed, state.tiles), feed.card, job.seed))
        _run_step(step, state, own)
        relay.finish_step()

    delivered = as_delivered(state.model)
    if model is None and isinstance(only := state.results[0], CondenseResult):
        state.before, after = headline(only)
    else:
        after = _final_measures(job, state, delivered, context)
    shown = exhibits.of_change(delivered, context) if job.changes_model else Exhibits()
    speed = measure_speed(job, state.model, context) if state.compressed else None
    relay.progress("done", 1)
    if state.compressed:
        _ancestors[state.model] = state.ancestor or source
    outcome = Outcome(
        before=state.before or after, after=after, steps=state.results, notes=state.notes
    )
    made = condensed(feed, state.tiles) if feed and state.tiles is not None else None
    outcome = with_speed(outcome, speed)
    report = Report(job, outcome, exhibits.with_samples(shown, made), relay.points)
    return Result(model and state.model, outcome, report, tuple(relay.offered), made)


def _run_step(step: Any, state: State, context: Context) -> None:
    start = time.perf_counter()
    result: StepResult
    if isinstance(step, Condense):
        model, (state.tiles, result) = state.model, condense(state.model, step, context)
    else:
        model, result = STEPS[step.type](state.model, step, context)
    if step.changes_model:
        untrained = state.model.card.weights == "random" and step.type in _UNTAUGHT
        model.card = model.card.model_copy(update={"weights": "random" if untrained else "derived"})
    if step.changes_model and step.type != "train" and not state.compressed:
        state.compressed = True
        if state.ancestor is None and state.model is not context.source:
            state.ancestor = state.model  # trained by this job, and about to be left behind
    state.model = model
    state.results.append(result.model_copy(update={"seconds": time.perf_counter() - start}))


def _final_measures(job: Job, state: State, delivered: Model, context: Context) -> Measures:
    """A job that only looks reports what it was asked to look at, rather than scoring again."""
    looks = [r for s, r in zip(job.steps, state.results, strict=True) if isinstance(s, Evaluate)]
    if looks and not job.changes_model:
        return Measures.model_validate(dict(looks[-1]))
    return _measure(delivered, context)


def _measure(model: Model, context: Context) -> Measures:
    split = context.feed.report if context.feed else None
    return measure(
        model, split, device=context.device, reporter=context.reporter, reference=context.source
    )


def _judges_a_drop(step: StepSpec) -> bool:
    return isinstance(step, Compress) and step.max_drop is not None


def _choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise InvalidRequestError('device: this machine has no CUDA GPU; write "auto" or "cpu"')
    return torch.device("cpu")


def _check_steps(job: Job, context: Context) -> None:
    """Refuse now what would otherwise fail only after the steps before it have run."""
    model = context.source
    for index, step in enumerate(job.steps):
        try:
            if isinstance(step, Project):
                column_counts({name: len(n) for name, n in column_norms(model).items()}, step)
            elif isinstance(step, Scope) and (step.include or step.exclude):
                analyse_scope(model, step)
            elif isinstance(step, Condense):
                check_condense(step, context.data.dataset)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"steps[{index}] ({step.type}): {error}") from None


def _name_teacher(step: Any, teachers: dict[str, Model]) -> Any:
    """A step names its teacher, so one that is given as an object gets a name."""
    if not isinstance(step, Mapping):
        return step
    named = {key: _name_teacher(value, teachers) for key, value in step.items()}
    if isinstance(teacher := named.get("teacher"), Model):
        named["teacher"] = f"teacher {len(teachers) + 1}"
        teachers[named["teacher"]] = teacher
    elif isinstance(teacher, PathLike):
        named["teacher"] = str(teacher)
    return named


def _check_type(name: str, value: object, kind: type, maker: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InvalidRequestError(
            f"{name}: expected a secateur.{kind.__name__}, not {type(value).__name__}; "
            f"make one with {maker}"
        )
