"""All that depends on what a model's outputs mean. `spec.tasks.TASKS` lists the tasks."""

from pkgutil import resolve_name

from secateur.model.module import Model
from secateur.model.readout import find_readout, with_scores
from secateur.spec.datasets import DatasetSummary
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card
from secateur.spec.pairing import is_pair_scorer
from secateur.spec.tasks import TASKS
from secateur.tasks.base import Task
from secateur.tasks.heads import final_activation


def task_of(card: Card) -> Task:
    return class_of(card.task or "outputs")(card)


def class_of(name: str) -> type[Task]:
    return resolve_name(TASKS[name].implementation)


def with_task(model: Model, stated: str | None) -> Card:
    """The model's card with the stated task; or its own, if that fits; or else a guess."""
    card, scored, decision = model.card, with_scores(model), find_readout(model).decision
    fitting = [name for name in TASKS if _fits(name, scored, decision)]
    if stated is not None and stated not in fitting:
        raise InvalidRequestError(
            f"task: the model's output, of shape {tuple(model.output_shape[1:])} for each input, "
            f"does not suit {stated}; choose from {', '.join(fitting)}"
        )
    if stated is not None or card.task in fitting:
        return _assign(scored, stated or card.task, guessed=card.task_guessed and not stated)
    guess = next(name for name in fitting if decision or class_of(name).plausible(scored))
    if guess == "outputs":  # keeping every output is right whatever they mean, so it is no guess
        return _assign(scored, None)
    return _assign(scored, guess, guessed=decision is None)


def settle_task(model: Model, data: DatasetSummary) -> Card:
    """The model's card, with a guessed task confirmed or replaced by what the labels are for."""
    card, kind = model.card, data.task or ""
    if kind == "reranking" and is_pair_scorer(card) and class_of(kind).fits(model):
        return _assign(with_scores(model), kind)  # its head cannot tell it from a regressor
    if not card.task_guessed:
        return card
    model = with_scores(model)
    able = [
        name
        for name, info in TASKS.items()
        if kind in info.labels and class_of(name).fits(model) and class_of(name).suits(model, data)
    ]
    return _assign(model, min(able, key=lambda n: TASKS[n].labels.index(kind))) if able else card


def _fits(name: str, scored: Model, decision: str | None) -> bool:
    if TASKS[name].generates:
        return False
    task = class_of(name)
    return task.fits(scored) and (decision is None or decision in task.decisions)


def _assign(model: Model, task: str | None, *, guessed: bool = False) -> Card:
    fields = {"task": task, "task_guessed": guessed, "activation": final_activation(model)}
    card = model.card.model_copy(update=fields)
    return card.model_copy(update={"num_classes": task_of(card).count_classes(model)})
