"""Running a job's steps in order, with its measures before and after."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from secateur.compress.step import interrupted
from secateur.condense.originals import condensed
from secateur.condense.step import stand_in
from secateur.context import Context, EarlierJob
from secateur.cost.bench import Bench
from secateur.data.dataset import Dataset
from secateur.data.feed import Feed
from secateur.data.objective import Objective
from secateur.evaluation.measures import measure
from secateur.evaluation.paired import set_aside
from secateur.language.model import LanguageModel
from secateur.loading import packing
from secateur.model.module import Model
from secateur.model.readout import as_returned, with_scores
from secateur.pipeline.binding import bind
from secateur.pipeline.caveats import QUANTIZATION_DROPPED
from secateur.pipeline.conclusion import conclude
from secateur.pipeline.language import execute_on_decoder
from secateur.pipeline.models import AnyModel
from secateur.pipeline.preflight import preflight
from secateur.pipeline.progress import JobReporter
from secateur.pipeline.result import Result
from secateur.pipeline.resume import State
from secateur.pipeline.steps import run_step
from secateur.report import previews
from secateur.report.page import Report
from secateur.spec.base import StepSpec
from secateur.spec.compression import Compress
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.events import Event
from secateur.spec.executors import Executor, Parent
from secateur.spec.jobs import Job
from secateur.spec.quantization import Quantize


def execute(
    job: Job,
    *,
    model: AnyModel | None,
    dataset: Dataset | None,
    teachers: Mapping[str, AnyModel] | None = None,
    ancestor: AnyModel | None = None,
    earlier: Mapping[str, EarlierJob] | None = None,
    on_event: Callable[[Event], None] | None = None,
    resume: Path | None = None,
    objective: Objective | None = None,
    executor: Executor | None = None,
    parent: Parent | None = None,
) -> Result:
    """Run a job, or go on from a file that one of its `Snapshot` events saved.

    `ancestor` is the model that `model` was compressed from, if an earlier job made it.
    `objective` holds a metric or a loss that is a function, and so cannot stand in a `Job`.
    """
    generates = isinstance(model, LanguageModel)
    job.check_inputs(
        has_model=model is not None, has_dataset=dataset is not None, generates=generates
    )
    objective, on_event = objective or Objective(job.metric), on_event or (lambda _: None)
    teachers, device = teachers or {}, _choose_device(job.device)
    if isinstance(model, LanguageModel):
        known: dict[str | None, AnyModel] = {None: ancestor or model}
        known.update(teachers.items())
        return execute_on_decoder(job, model, dataset, known, device, on_event, resume, objective)
    source, feed = bind(stand_in(job, dataset) if model is None else model, dataset, job, objective)
    original = None if ancestor is None else _scored(ancestor)
    state = State.load(resume, packing) if resume else State(source, packing, original)
    reporter = JobReporter(job, state, on_event)
    context = Context(
        source=source,
        feed=feed,
        seed=job.seed,
        device=device,
        devices=job.devices,
        reporter=reporter,
        teachers={name: _scored(each) for name, each in teachers.items()},
        ancestor=original,
        earlier=earlier or {},
        executor=executor,
        parent=parent,
        bench=Bench(job.target, reporter),
        unseen=set_aside(feed) if feed and any(map(_judges_a_drop, job.steps)) else None,
    )
    context.bench.check(job.meters)
    requantized = isinstance(job.steps[-1], Quantize)
    if (
        model is not None
        and model.quantization
        and job.changes_model
        and not (requantized or resume)
    ):
        reporter.warn(QUANTIZATION_DROPPED)
    execution = _Execution(job, state, context, reporter)
    if not resume:
        execution.begin()
    if state.needs_int8 and state.model.quantization is None:
        step = next((step for step in job.steps if isinstance(step, Quantize)), Quantize())
        state.model, _ = run_step(state.model, step, context)
    for index in range(len(state.results), len(job.steps)):
        execution.run_step(index)
    try:
        return execution.finish(model)
    except KeyboardInterrupt as error:  # only the last scoring and timing are lost
        if state.compressed:
            raise interrupted(as_returned(state.model)) from error
        raise


@dataclass(frozen=True)
class _Execution:
    job: Job
    state: State[Model]
    context: Context
    reporter: JobReporter

    def begin(self) -> None:
        feed = self.context.feed
        for note in feed.notes if feed else ():
            self.reporter.warn(note)
        preflight(self.job, self.context)
        if self.job.changes_model:
            context, split = self.context, feed.report if feed else None
            self.state.before = measure(
                context.source, split, device=context.device, reporter=self.reporter
            )

    def run_step(self, index: int) -> None:
        step, state, start = self.job.steps[index], self.state, time.perf_counter()
        self.reporter.start_step(index)
        context = replace(
            self.context, ancestor=state.ancestor, readings=self.job.readings_before(index)
        )
        if small := self._condensed():
            context = replace(
                context, feed=Feed(small, context.data.card, context.seed, context.data.objective)
            )

        if isinstance(step, Compress) and not state.compressed:
            context = replace(context, ancestor=self._ancestor())  # as its plan's steps will have
        made, result = run_step(state.model, step, context)
        if isinstance(made, torch.Tensor):
            state.tiles = made
        elif step.changes_model:
            self._adopt(made, step)
        state.results.append(result.model_copy(update={"seconds": time.perf_counter() - start}))
        self.reporter.finish_step()

    def finish(self, given: Model | None) -> Result:
        job, state, context, dataset = self.job, self.state, self.context, self._condensed()
        model, outcome, shown = conclude(job, context, state, given)
        return Result(
            model=model,
            outcome=outcome,
            models=tuple(map(as_returned, self.reporter.offered)),
            dataset=dataset,
            _report=Report(
                job, outcome, previews.with_samples(shown, dataset), self.reporter.points
            ),
            _ancestor=(state.ancestor or context.source) if state.compressed else None,
        )

    def _adopt(self, model: Model, step: StepSpec) -> None:
        """Make a step's model the current one, and keep track of where it came from."""
        state = self.state
        if step.compresses and not state.compressed:
            state.compressed, state.ancestor = True, self._ancestor()
        state.model = model

    def _ancestor(self) -> Model | None:
        """Before the first compression: a model that this job has trained will be left behind."""
        state = self.state
        return state.ancestor or (None if state.model is self.context.source else state.model)

    def _condensed(self) -> Dataset | None:
        tiles = self.state.tiles
        return None if tiles is None else condensed(self.context.data, tiles)


def _scored(teacher: AnyModel) -> Model:
    if isinstance(teacher, LanguageModel):
        raise MismatchError(
            "teacher: a language model can teach only another; give one like the model"
        )
    return with_scores(teacher)


def _judges_a_drop(step: StepSpec) -> bool:
    return isinstance(step, Compress) and step.max_drop is not None


def _choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise InvalidRequestError('device: this machine has no CUDA GPU; write "auto" or "cpu"')
    return torch.device("cpu")
