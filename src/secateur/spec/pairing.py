"""Whether a model and a dataset go together, as far as the card and the summary tell.

This needs no torch, so the service can say it before a job is queued. A job checks more.
"""

from math import prod

from secateur.spec.class_names import match
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.tasks import TASKS


def check_pair(card: Card, summary: DatasetSummary) -> tuple[str, ...]:
    """Raise MismatchError where every job on the two would fail. Gives what a job would assume."""
    _check_inputs(card, summary)
    task = card.task_info
    if summary.task is None or not task.labels:
        return ()
    if summary.task not in task.labels:
        if card.task_guessed and task.dense == TASKS[summary.task].dense:
            return (f"The model's task is a guess. By the labels, it is {summary.task}.",)
        raise MismatchError(
            f"the model does {card.task}, and the dataset is labelled for {summary.task}; load "
            "the model with another `task`, or the dataset with layout='unlabelled'"
        )
    if task.numeric or card.num_classes is None or not summary.classes:
        return ()
    if card.task_guessed and card.num_classes == 1:  # the labels may yet prove to be quantities
        return ()
    note = match(summary.classes, card, {}).note
    return (note,) if note else ()


def _check_inputs(card: Card, summary: DatasetSummary) -> None:
    shape, wanted = summary.shape, card.input_size
    if summary.layout == "text":
        if card.text is None:
            raise MismatchError(
                "the dataset holds texts, and the model has no tokenizer; give a Hugging Face "
                "model by its name or as its folder"
            )
        return
    if card.text and (shape is None or len(shape) == 3):
        raise MismatchError("the model reads text, and the dataset holds images; give it texts")
    if card.inputs or shape is None:  # named inputs are matched to arrays that no summary lists
        return
    if len(shape) == len(wanted) == 3:  # images are resized, and grey and RGB convert
        fits = shape[0] == wanted[0] or {shape[0], wanted[0]} == {1, 3}
        fits |= summary.layout == "arrays" and wanted == (*shape[1:], shape[0])  # channels last
    else:
        fits = prod(shape) == prod(wanted)
    if not fits:
        raise MismatchError(
            f"the model takes inputs of shape {wanted}, and the samples have shape {shape}; "
            "check the model's `input_size`, or give other data"
        )
