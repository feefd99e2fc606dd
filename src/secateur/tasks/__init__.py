"""All that depends on what a model's outputs mean. `spec.tasks.TASKS` lists the tasks."""

from pkgutil import resolve_name

from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card
from secateur.spec.tasks import TASKS
from secateur.tasks.base import Task


def task_of(card: Card) -> Task:
    return resolve_name(card.task_info.implementation)(card)


def infer_task(model: Model, stated: str | None) -> str | None:
    """The stated task if it fits the model, or else the first that does. None for `outputs`."""
    fitting = [
        name for name, info in TASKS.items() if resolve_name(info.implementation).fits(model)
    ]
    if stated is None:
        return None if fitting[0] == "outputs" else fitting[0]
    if stated not in fitting:
        raise InvalidRequestError(
            f"task: the model's output, of shape {tuple(model.output_shape[1:])} for each input, "
            f"does not suit {stated}; choose from {', '.join(fitting)}"
        )
    return stated
