"""Cells that list several labels, such as `cat;indoors` or `[3, 17]`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from secateur.data.tables.numbers import number
from secateur.spec.class_names import fold
from secateur.spec.errors import InvalidDatasetError

_QUOTED = re.compile(r"""(["'])(.*?)\1(?=[,\s]|$)""")
_PLURAL = ("tags", "labels", "classes", "categories")
_QUANTITY = ("score", "similarity", "rating")


def as_lists(
    cells: Sequence[str], heading: str, decimal: str | None
) -> dict[str, list[str]] | None:
    """Each cell's items, or None where a cell is one label."""
    if 2 * sum(cell[0] + cell[-1] == "[]" for cell in cells) > len(cells):
        return {cell: _bracketed(cell.strip("[]")) for cell in cells}
    if all(re.fullmatch(r"\d+(, ?\d+)*", cell) for cell in cells) and "," in "".join(cells):
        return _listed_numbers(_split(cells, ","), heading, decimal)
    if 2 * sum(number(cell) is not None for cell in cells) > len(cells) and "." in "".join(cells):
        return None
    for separator in ";|," + " " * heading.endswith(_PLURAL):
        if _recur(lists := _split(cells, separator)):
            return lists
    return None


def _listed_numbers(
    lists: dict[str, list[str]], heading: str, decimal: str | None
) -> dict[str, list[str]] | None:
    """`12,27` is two classes, or one number."""
    if any(number(cell) is None for cell in lists):
        return lists
    pairs = {cell: parts for cell, parts in lists.items() if parts[1:]}
    decimals = any(a == b or re.match(r"0\d", b) for a, b, *_ in pairs.values())
    thousands = all(len(parts[-1]) == 3 for parts in pairs.values())
    if decimal == "," or decimals or heading.endswith(_QUANTITY):
        return None
    if heading.endswith(_PLURAL) or (decimal and not thousands):
        return lists
    if not thousands and (_recur(lists) or re.fullmatch(r"\d+|label|class|category", heading)):
        raise InvalidDatasetError(
            f"the label {next(iter(pairs))!r} is one number with decimal=',' and a list of two "
            "classes with decimal='.'; state which"
        )
    return None


def _recur(lists: Mapping[str, list[str]]) -> bool:
    """A class may hold a comma or a space too, so cells are lists only if their parts recur."""
    sets = [{*map(fold, each)} for each in lists.values()]
    uses = Counter(tag for tags in sets for tag in tags)
    several = [tags for tags in sets if len(tags) > 1]
    return 2 * sum(min(uses[tag] for tag in tags) > 1 for tags in several) > len(several)


def _split(cells: Sequence[str], separator: str) -> dict[str, list[str]]:
    return {c: [tag for part in c.split(separator) if (tag := part.strip(" '\""))] for c in cells}


def _bracketed(inside: str) -> list[str]:
    """As JSON, Python and NumPy write a list. NumPy leaves out the commas."""
    if quoted := _QUOTED.findall(inside) if inside.startswith(("'", '"')) else []:
        return [tag.strip() for _, tag in quoted]
    numbers = all(number(part) is not None for part in inside.split())
    parts = inside.split() if numbers and "," not in inside else inside.split(",")
    return [part.strip() for part in parts if part.strip()]
