"""Layer-name patterns, as every step that names layers reads them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from glob import escape
from typing import TypeVar

from secateur.spec.base import suggest
from secateur.spec.errors import InvalidRequestError

Value = TypeVar("Value")


def literal(name: str) -> str:
    """The pattern for one layer, whatever characters its name has."""
    return escape(name)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern names this layer, or a block that contains it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(names: Iterable[str], patterns: Iterable[str], field: str) -> list[str]:
    """The names that some pattern matches, in order. A pattern that matches none is an error."""
    known = list(dict.fromkeys(names))
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in known if matches(name, pattern)]
        if not found:
            raise InvalidRequestError(
                f"{field}: {pattern!r} matches no layer; {suggest(pattern, known)}"
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def assign(names: Iterable[str], values: Mapping[str, Value], field: str) -> dict[str, Value]:
    """A value for each name that some pattern matches. Of two patterns, the later one counts.

    A layer's own name stands for that layer alone, and not for any layers below it.
    """
    known = {literal(name): name for name in names}
    return {
        name: value
        for pattern, value in values.items()
        for name in (
            [known[pattern]] if pattern in known else select(known.values(), [pattern], field)
        )
    }
