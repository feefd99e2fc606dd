"""`secateur.run`: a job from plain Python values, with no service."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import ValidationError
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as ProgressBar

from secateur.context import EarlierJob
from secateur.data.dataset import Dataset
from secateur.data.objective import Objective
from secateur.language.model import LanguageModel
from secateur.model.module import Model
from secateur.pipeline import execute
from secateur.pipeline.models import AnyModel, load_model
from secateur.pipeline.result import Result
from secateur.report.figures import duration
from secateur.report.folder import RESULT_FILE
from secateur.spec.base import StepSpec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Event, Progress
from secateur.spec.jobs import Job, Outcome
from secateur.spec.service import MODEL_FILE

# What each result was compressed from, so that a later `distill` finds its teacher.
_ancestors: WeakKeyDictionary[AnyModel, AnyModel] = WeakKeyDictionary()


def run(
    steps: Iterable[Mapping[str, Any] | StepSpec],
    *,
    model: AnyModel | None = None,
    dataset: Dataset | None = None,
    seed: int = 0,
    device: str = "auto",
    devices: int = 1,
    target: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    require: Mapping[str, float] | None = None,
    progress: bool = False,
) -> Result:
    """Run `steps` in this process. The model and the dataset are left as they are.

    A step's `teacher` is a `Model`, or the path of a file that `load_model` reads on its own.
    Its `continue_from` is a `Result`, or the folder that one was saved to.
    `metric` is a name, or a function of a whole split's outputs and labels where higher is better.
    `loss` is a function of a batch's. `require` decides the result's `accepted`. `progress` draws a
    bar on standard error.
    """
    if not isinstance(model, LanguageModel):
        _check_type(
            "model", model, Model, "secateur.capture(module, example) or secateur.load_model"
        )
    _check_type("dataset", dataset, Dataset, "secateur.load_dataset")
    if isinstance(steps, Mapping | StepSpec | str):
        raise InvalidRequestError("steps: give a list of steps, even where there is only one")
    if loss is not None and not callable(loss):
        raise InvalidRequestError("loss: give a function of a batch's outputs and labels")
    teachers: dict[str, AnyModel] = {}
    earlier: dict[str, EarlierJob] = {}
    job = Job.parse(
        {
            "steps": [_as_plain_data(step, teachers, earlier) for step in steps],
            "seed": seed,
            "device": device,
            "devices": devices,
            "target": target or {},
            "metric": None if callable(metric) else metric,
            "require": require,
        }
    )
    teachers |= {name: load_model(name) for name in job.teachers - teachers.keys()}
    earlier |= {name: _read_saved_job(Path(name)) for name in job.continued - earlier.keys()}
    ancestor = None if model is None else _ancestors.get(model)
    with _progress_bar(on_event) if progress else nullcontext(on_event) as listener:
        result = execute(
            job,
            model=model,
            dataset=dataset,
            teachers=teachers,
            ancestor=ancestor,
            earlier=earlier,
            on_event=listener,
            objective=Objective(metric, loss),
        )
    if result.model and result._ancestor:
        _ancestors[result.model] = result._ancestor
    return result


@contextmanager
def _progress_bar(on_event: Callable[[Event], None] | None) -> Iterator[Callable[[Event], None]]:
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with ProgressBar(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)

        def listen(event: Event) -> None:
            if isinstance(event, Progress):
                left = f", {duration(event.eta_seconds)} left" if event.eta_seconds else ""
                bar.update(task, completed=event.fraction, description=event.phase + left)
            if on_event:
                on_event(event)

        yield listen


def _as_plain_data(step: Any, teachers: dict[str, AnyModel], earlier: dict[str, EarlierJob]) -> Any:
    """The step with a name in place of each model or `Result`, and its paths as text.

    Those objects are added to `teachers` and `earlier` under their names.
    """
    if not isinstance(step, Mapping):
        return step
    named = {key: _as_plain_data(value, teachers, earlier) for key, value in step.items()}
    if isinstance(teacher := named.get("teacher"), AnyModel):
        named["teacher"] = f"teacher {len(teachers) + 1}"
        teachers[named["teacher"]] = teacher
    if isinstance(result := named.get("continue_from"), Result):
        named["continue_from"] = f"result {len(earlier) + 1}"
        earlier[named["continue_from"]] = _earlier(result.outcome, result.models)
    return {key: str(v) if isinstance(v, PathLike) else v for key, v in named.items()}


def _read_saved_job(folder: Path) -> EarlierJob:
    try:
        outcome = Outcome.model_validate_json((folder / RESULT_FILE).read_bytes())
    except (OSError, ValidationError):
        raise InvalidRequestError(
            f"continue_from: {folder} has no readable {RESULT_FILE}; give a search's result, or "
            "the folder that it was saved to"
        ) from None
    return _earlier(outcome, map(load_model, folder.glob(MODEL_FILE)))


def _earlier(outcome: Outcome, models: Iterable[AnyModel]) -> EarlierJob:
    return EarlierJob(outcome, [model for model in models if isinstance(model, Model)])


def _check_type(name: str, value: object, kind: type, maker: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InvalidRequestError(
            f"{name}: expected a secateur.{kind.__name__}, not {type(value).__name__}; "
            f"make one with {maker}"
        )
