"""What the New job form can say before Start, from a model's card and a dataset's summary.

Nothing is refused here that a job could run well.
"""

from collections.abc import Iterator

from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.metrics import metric_info
from secateur.spec.models import Card
from secateur.spec.service import JobRequest
from secateur.spec.tasks import TASKS, TaskInfo


def check_normalisation(card: Card, summary: DatasetSummary) -> None:
    """Refuse a mean that is in 0..255, for pixels that are in 0..1."""
    is_unit_range = summary.mean and all(0 <= value <= 1 for value in summary.mean)
    if not (is_unit_range and len(card.input_size) == 3 and card.mean and max(card.mean) > 1):
        return
    mean, std = (", ".join(f"{x / 255:.3g}" for x in each or ()) for each in (card.mean, card.std))
    raise MismatchError(
        f"the model's mean reaches {max(card.mean):g}, but it is subtracted from pixels of 0 to 1; "
        f"divide by 255, and load the model with `mean` {mean} and `std` {std}"
    )


def suitable_metrics(card: Card, summary: DatasetSummary | None) -> list[str]:
    if summary is None:
        return [*card.task_info.unlabelled]
    tasks, labelled = _possible_tasks(card, summary), summary.task is not None
    names = (name for task in tasks for name in (task.metrics if labelled else task.unlabelled))
    return [*dict.fromkeys(names)]


def _possible_tasks(card: Card, summary: DatasetSummary) -> list[TaskInfo]:
    """Its own, and those that the labels may yet put in its place."""
    own = card.task_info
    confirmed = own.labels[:1] == (summary.task,) and card.num_classes == len(summary.classes)
    if confirmed or (summary.task in own.labels and not card.task_guessed) or not own.labels:
        return [own]
    if summary.task and not card.task_guessed:  # as a scorer of pairs becomes a reranker
        return [own, TASKS[summary.task]]
    return [own, *(task for task in TASKS.values() if summary.task in task.labels)]


def check_goal(job: JobRequest, card: Card, summary: DatasetSummary | None) -> None:
    if card.task_info.generates and job.target.batch > 1:
        raise InvalidRequestError("target.batch: a language model is timed on one request; write 1")
    if job.target.length and not card.text and "sequence" not in card.dims:
        raise InvalidRequestError("target.length: the model has no free length; leave it out")
    is_scored = summary is not None or card.task_info.generates
    if job.metric and is_scored and job.metric not in (usable := suitable_metrics(card, summary)):
        lacks_labels = job.metric in card.task_info.metrics
        cause = "needs labels, and the dataset has none" if lacks_labels else "does not suit it"
        raise InvalidRequestError(
            f"metric: the model does {card.task or 'no known task'}, and {job.metric} {cause}; "
            f"choose from {', '.join(usable)}"
        )


def check_continuation(job: JobRequest, earlier: JobRequest) -> Iterator[str]:
    """Gives the doubts: two uploads may hold the same, which only a worker can tell."""
    for name in ("seed", "target"):
        if getattr(job, name) != getattr(earlier, name):
            raise InvalidRequestError(
                f"the search that this goes on with had another {name}; give the same, or search "
                "afresh"
            )
    for name in ("model", "dataset"):
        if getattr(job, name) != getattr(earlier, name):
            yield (
                f"The search that this goes on with had another {name}. Unless this one holds the "
                "same, the job will fail: search afresh, or apply that search's plan."
            )


def notes_on_units(job: JobRequest, card: Card, summary: DatasetSummary | None) -> Iterator[str]:
    """The form asks for a loss in points, which not every metric has."""
    limits = [getattr(each, "max_drop", None) for each in (job.require, *job.steps)]
    info = metric_info(job.metric or next(iter(suitable_metrics(card, summary)), None))
    if info.relative and any(limit is not None for limit in limits):
        yield f"{info.label} is compared by ratio, so a point of loss is a rise of 1% in the error."
