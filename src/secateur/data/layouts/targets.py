"""Labels in a table that are more than one class: several tags, or numbers to predict."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from secateur.data.classes import unite
from secateur.spec.errors import InvalidDatasetError

_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_MOST_NUMBERED_CLASSES = 32
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'\s])\d{3}((?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d+)?"
)


class Targets(NamedTuple):
    task: str
    classes: tuple[str, ...]
    rows: list[list[float] | None]
    """None for a sample with no label."""


def number(cell: str) -> float | None:
    """With a decimal point or comma, thousands or a currency. 1,234 is ambiguous: None."""
    cell = cell.strip().strip("$€£¥").strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        return None
    if (grouped := _GROUPED.fullmatch(cell)) and (cell.count(".") != 1 or grouped["decimals"]):
        cell = cell.replace(grouped["mark"], "")
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def flag(cell: str) -> float | None:
    """0 or 1, however it is spelt."""
    value = _FLAGS.get(cell.casefold(), number(cell))
    return value if value in (0, 1) else None


def of_columns(
    names: Sequence[str], cells: Sequence[Sequence[str]], places: Sequence[str]
) -> Targets:
    """From several columns: one flag for each class, or numbers. `places` name the rows."""
    flags = all(flag(cell) is not None for row in cells for cell in row if cell)
    rows = [_parsed(row, place, flags=flags) for row, place in zip(cells, places, strict=True)]
    return Targets("multilabel", tuple(names), rows) if flags else Targets("regression", (), rows)


def of_column(
    cells: Sequence[str], places: Sequence[str], heading: str, classes: Sequence[str] | None
) -> Targets | None:
    """From one column of numbers, or of lists of tags. None where each cell is one class."""
    distinct = {cell for cell in cells if cell}
    numbers = [value for value in map(number, distinct) if value is not None]
    many = len(distinct) > min(_MOST_NUMBERED_CLASSES, len(cells) // 2)
    if not classes and many and 2 * len(numbers) > len(distinct) and any(n % 1 for n in numbers):
        return Targets(
            "regression", (), [_parsed([c], p) for c, p in zip(cells, places, strict=True)]
        )
    if distinct <= {*(classes or ())} or not (separator := _separator(distinct, heading)):
        return None
    tags = [_tags(cell, separator) for cell in cells]
    names, position = unite([{tag for row in tags for tag in row}], classes)
    marked = [{position[tag] for tag in row} for row in tags]
    return Targets(
        "multilabel", names, [[float(i in row) for i in range(len(names))] for row in marked]
    )


def _parsed(row: Sequence[str], place: str, *, flags: bool = False) -> list[float] | None:
    if not any(row):
        return None
    values = [flag(cell or "0") if flags else number(cell) for cell in row]
    if None in values:
        raise InvalidDatasetError(
            f"{place} has {row[values.index(None)]!r} where a number is due; write it like 1234.5"
        )
    return [value or 0.0 for value in values]


def _separator(cells: Collection[str], heading: str) -> str | None:
    """A class may hold a comma or a space too, so a cell is a list only if its parts recur."""
    if all(re.fullmatch(r"\[.*\]", cell) for cell in cells):
        return ","
    for separator in ";|," + " " * heading.endswith(("tags", "labels", "classes")):
        lists = [set(_tags(cell, separator)) for cell in cells]
        uses = Counter(tag for tags in lists for tag in tags)
        several = [tags for tags in lists if len(tags) > 1]
        if 2 * sum(min(uses[tag] for tag in tags) > 1 for tags in several) > len(several):
            return separator
    return None


def _tags(cell: str, separator: str) -> list[str]:
    return [tag for part in cell.strip("[]").split(separator) if (tag := part.strip(" '\""))]
