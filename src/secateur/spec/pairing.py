"""Whether a model and a dataset go together, as far as the card and the summary tell.

This needs no torch, so the service can say it before a job is queued. A job checks more.
"""

from collections.abc import Mapping, Sequence
from math import prod

from secateur.spec.class_names import ClassMatch, match
from secateur.spec.datasets import TEXT_LAYOUTS, DatasetSummary
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card
from secateur.spec.tags import match_tags
from secateur.spec.tasks import TASKS

UNUSED_SPANS = (
    "The model neither tags words nor answers questions as the labels do, so they go unused."
)


def check_pair(card: Card, summary: DatasetSummary) -> tuple[str, ...]:
    """Raise MismatchError where every job on the two would fail. Gives what a job would assume."""
    _check_inputs(card, summary)
    task = card.task_info
    if summary.task is None or not task.labels:
        return ()
    if summary.task not in task.labels:
        theirs = TASKS[summary.task]
        if theirs.windowed:
            return (UNUSED_SPANS,)
        if summary.task == "reranking" and is_pair_scorer(card):
            return ("With these judgements, the model is scored as a reranker.",)
        boxes = "detection" in (summary.task, card.task)
        if card.task_guessed and task.dense == theirs.dense and not boxes:
            return (f"The model's task is a guess. By the labels, it is {summary.task}.",)
        raise label_mismatch(card, summary.task)
    if task.numeric or card.num_classes is None or not summary.classes:
        return ()
    if card.task_guessed and card.num_classes == 1:  # the labels may yet prove to be quantities
        return ()
    note = match_labels(summary.classes, card, {}).note
    return (note,) if note else ()


def match_labels(classes: Sequence[str], card: Card, examples: Mapping[int, str]) -> ClassMatch:
    """A dataset's classes by their names; tags by the kinds of entity that they name."""
    return (
        match_tags(classes, card)[1] if card.task_info.windowed else match(classes, card, examples)
    )


def is_pair_scorer(card: Card) -> bool:
    """Whether it is a reranker, or loads as a reranker does: with one or two outputs for a pair."""
    usual = card.task in ("reranking", "regression", "binary", "classification")
    return usual and bool(card.text and card.text.joins_pairs) and (card.num_classes or 1) <= 2


def label_mismatch(card: Card, kind: str) -> MismatchError:
    """The refusal of labels for `kind`, with fixes that work for this model."""
    if kind == "detection":  # stating the task cannot help: loading has tried every layout
        return MismatchError(
            "the dataset has boxes, and the model's outputs are in no one detector's layout that "
            "is known; if one is theirs, state it as `detections`. To compress it by its raw "
            "outputs, with the boxes unused, load the model with task='outputs'. To score it by "
            "AP, wrap it in Python so that it returns corners and scores, and save that"
        )
    fix = f'if the model does that, load it with task="{kind}"'
    if card.task == "image" and kind == "classification":
        fix = "if its two folders hold inputs and their targets, load it with layout='pairs'"
    elif kind == "reranking":
        fix = "for a table of plain pairs with labels, load the dataset with layout='text'"
    return MismatchError(
        f"the model does {card.task}, and the dataset is labelled for {kind}; {fix}. To use no "
        "labels, load the dataset with layout='unlabelled'"
    )


def _check_inputs(card: Card, summary: DatasetSummary) -> None:
    shape, wanted = summary.shape, card.input_size
    if summary.layout in TEXT_LAYOUTS:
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
