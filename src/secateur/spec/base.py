"""The bases of every request and result, and validation errors in plain words."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from secateur.spec.errors import InvalidRequestError

# Pydantic puts the alternative of a union into an error's path, by names such as these.
_ALTERNATIVE = re.compile(r"constrained-\w+|int|float|str|bool|none|[\w-]*\[.*\]")


def _whole(value: object) -> object:
    """Some JSON writers spell every number as 7.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True), BeforeValidator(_whole)]


Plan = tuple[dict[str, Any], ...]
"""Ordinary steps as plain data, with nothing left for a clock to choose."""


class Spec(BaseModel):
    """Something that a user asks for: frozen, finite, and with no unknown fields."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for name in data:
                if name not in cls.model_fields:
                    raise ValueError(f"unknown field {name!r}; {suggest(name, cls.model_fields)}")
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate `data`, raising Secateur's own error rather than pydantic's."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidRequestError(describe(error.errors())) from None


class StepSpec(Spec):
    """One step of a job."""

    changes_model: ClassVar[bool] = True
    learns: ClassVar[bool] = True
    """False for a step that leaves random weights random."""
    renames_layers: ClassVar[bool] = False
    """Whether later steps may name layers that the job's input does not have."""

    def plain(self, **changes: Any) -> dict[str, Any]:
        """As it stands in a plan: in JSON's types, and without the options at their defaults."""
        step = self.parse({**dict(self), **changes})
        fields = step.model_dump(mode="json", exclude_defaults=True)
        if during := getattr(step, "during", None):
            fields["during"] = during.plain()
        return {"type": dict(step)["type"], **fields}

    @property
    def training(self) -> Any:
        """The `Train` or `Distill` step that this one is, or that it runs inside itself."""
        return None

    @property
    def relearns(self) -> bool:
        """Whether its input may score at chance, since it learns from labels or another model."""
        return False

    @property
    def compresses(self) -> bool:
        """Whether its result descends from an uncompressed model, which can teach it."""
        return self.changes_model

    @property
    def needs_data(self) -> bool:
        """Whether a job without a dataset must be refused."""
        return False

    @property
    def effort(self) -> float:
        """Roughly how long the step takes, in training epochs, for the job's progress and ETA."""
        return float(getattr(self, "epochs", None) or 0.5 * self.changes_model or 0.15)


class Record(BaseModel):
    """Something that Secateur reports. Fields added by a later release are ignored on reading."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class StepRecord(Record):
    """What one step did."""

    seconds: float = 0.0
    """Wall time of the step."""
    plan: Plan | None = None
    """The steps that make the same model again, where this one left something to choose."""

    offers: ClassVar[str | None] = None
    """The field that lists the models which the step offers besides its result."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """The fix for a name that is not among `choices`: the nearest one, or else the first few."""
    known = list(choices)
    if nearest := get_close_matches(str(name), known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known[:24])}{', ...' if len(known) > 24 else ''}"


def one_of(table: Mapping[str, object]) -> tuple[AfterValidator, WithJsonSchema]:
    """Annotations that hold a string to the keys of a table, as `Literal` does to a fixed list."""

    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"{name!r} is unknown; {suggest(name, table)}")
        return name

    return AfterValidator(check), WithJsonSchema({"type": "string", "enum": [*table]})


def describe(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as `steps[0].prune.budget.macs: what is wrong`, joined in one line."""
    by_path: dict[str, dict[str, None]] = {}
    for error in errors:
        parts = (part for part in error["loc"] if not _ALTERNATIVE.fullmatch(str(part)))
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in parts).lstrip(".")
        message = error["msg"].removeprefix("Value error, ")
        message += _nearest_choice(error)
        if error.get("type") == "string_type" and isinstance(error.get("input"), int | float):
            message += " (put it in quotes)"
        by_path.setdefault(path, {})[message] = None
    lines = []
    for path, (first, *others) in by_path.items():
        message = ", or ".join([first, *(each.removeprefix("Input should ") for each in others)])
        lines.append(f"{path}: {message}" if path else message)
    return "; ".join(lines)


def _nearest_choice(error: Mapping[str, Any]) -> str:
    """A hint for a misspelt step type or choice. Pydantic has listed them all already."""
    context = error.get("ctx") or {}
    choices = re.findall(r"'(\w+)'", str(context.get("expected_tags") or context.get("expected")))
    given = context.get("tag", error.get("input"))
    nearest = get_close_matches(given, choices, n=1) if isinstance(given, str) else []
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
