"""A job as the command line gives it: a recipe file, a goal, and settings that override them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from secateur.spec.base import Spec
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidRequestError
from secateur.spec.jobs import Job
from secateur.spec.language import LLAMA_CPP
from secateur.spec.models import ModelOptions
from secateur.spec.service import Linked, Queued
from secateur_app.cli import documents

MINUTES = 5

Fields = dict[str, Any]


class _LinkedModel(ModelOptions, Linked):
    pass


class _LinkedDataset(DatasetOptions, Linked):
    pass


class Inputs(Spec):
    """How to read the model and the dataset."""

    model: _LinkedModel = _LinkedModel()
    dataset: _LinkedDataset = _LinkedDataset()

    @classmethod
    def parse(cls, data: Any) -> Self:
        return super().parse(documents.settled(cls, data))


class Recipe(Inputs, Job, Queued):
    """A job request whose `model` and `dataset` are loading options instead of ids."""

    def request(self) -> Fields:
        """The job's own fields, as they were given."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={"model", "dataset"})


def compose(
    file: Path | None,
    goal: Fields,
    settings: Sequence[str],
    *,
    has_dataset: bool,
    generates: bool = False,
) -> Recipe:
    """`generates` says that it is for a language model, which writes its own data."""
    fields = _read(file) if file else {}
    if goal and "steps" in fields:
        raise InvalidRequestError(f"{file} has steps of its own; leave out either them or the goal")
    if goal:
        described = "dataset" in fields or any(text.startswith("dataset") for text in settings)
        fields["steps"] = [_step(goal, has_dataset or described or generates)]
    fields = override(fields, settings)
    if generates and isinstance(target := fields.setdefault("target", {}), dict):
        target.setdefault("runtime", LLAMA_CPP)
    # A field that is unknown may be `steps` misspelt, which validation points out.
    if "steps" not in fields and fields.keys() <= Recipe.model_fields.keys():
        raise InvalidRequestError(
            "give a goal, such as --speedup 2, --max-drop 0.01 or --budget macs=0.5; "
            "or steps, in a --recipe"
        )
    return Recipe.parse(fields)


def goal_of(speedup: float | None, max_drop: float | None, limits: Sequence[str]) -> Fields:
    budget = dict(_pair("--budget", limit, "macs=0.5") for limit in limits)
    if speedup is not None:
        if not speedup > 1:
            raise InvalidRequestError("--speedup: give a number above 1; 2 is twice as fast")
        budget["latency"] = 1 / speedup
    if budget and max_drop is not None:
        raise InvalidRequestError("--max-drop is a goal of its own; drop --speedup and --budget")
    return {"budget": budget} if budget else {} if max_drop is None else {"max_drop": max_drop}


def override(fields: Fields, settings: Sequence[str]) -> Fields:
    """Apply each `a.b.0.c=VALUE`."""
    for setting in settings:
        path, value = _pair("--set", setting, "model.input_size=[3,64,64]")
        *parents, last = path.split(".")
        holder: Any = fields
        for part in parents:
            key = _key(holder, part, path)
            holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder[key]
        holder[_key(holder, last, path)] = value
    return fields


def _key(holder: Any, part: str, path: str) -> str | int:
    if isinstance(holder, dict):
        return part
    if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
        return int(part)
    raise InvalidRequestError(f"--set {path}: there is no {part!r} there; a list counts from 0")


def _step(goal: Fields, has_dataset: bool) -> Fields:
    if has_dataset or "max_drop" in goal:
        return {"type": "compress", **goal, "minutes": MINUTES}
    return {"type": "prune", **goal}


def _pair(flag: str, text: str, example: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InvalidRequestError(f"{flag} {text}: write NAME=VALUE, such as {example}")
    return name, documents.read_value(value, f"{flag} {name}")


def _read(file: Path) -> Fields:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InvalidRequestError(f"--recipe: {file} cannot be read ({reason})") from None
    content = documents.read(text, str(file))
    if not isinstance(content, list | dict):
        raise InvalidRequestError(f"{file} must hold a list of steps, or a mapping with `steps`")
    return {"steps": content} if isinstance(content, list) else content
