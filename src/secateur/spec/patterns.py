"""Layer-name patterns, as every step that names layers reads them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from secateur.spec.base import suggest
from secateur.spec.errors import InvalidRequestError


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
