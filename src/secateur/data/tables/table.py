"""A table of strings, and finding the header among the rows of a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from secateur.data.tables.numbers import number
from secateur.settings import Settings
from secateur.spec.errors import InvalidDatasetError

NESTED = re.compile(r"""\{(["'].*)?\}|\[[\[{].*\]""", re.DOTALL)
"""A cell that holds an object, or a list of objects or of lists."""
_TITLE_ROWS = 20  # how far down a header is looked for


class Row(NamedTuple):
    line: int
    cells: list[str]


class Hints(NamedTuple):
    """What the caller knows of a table before it is read."""

    settings: Settings
    is_heading: Callable[[str], bool]
    names_image: Callable[[str], bool] | None = None

    def check_cells(self, name: str, count: int) -> None:
        if count > self.settings.max_table_cells:
            raise InvalidDatasetError(
                f"{name} has more than {self.settings.max_table_cells:,} cells; drop the columns "
                "that are not needed, or raise SECATEUR_MAX_TABLE_CELLS"
            )


@dataclass(frozen=True)
class Table:
    name: str
    titles: list[str]
    """The column names as they are written. Empty if there is no header."""
    columns: list[list[str]]
    lines: Sequence[int]
    lacking: Mapping[int, int] = field(default_factory=dict)
    """For each column that some row lacks altogether, the first such line."""
    split: str | None = None
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By title, the classes that the file declares for a column."""
    semicolons: bool = False
    """Whether they divide its cells, as they do where the comma is the decimal mark."""
    margins: Sequence[str] = ()
    """Of a file of plain lines: the line breaks and the indentation before each row."""

    @cached_property
    def headings(self) -> list[str]:
        """The titles in plain form, or else the columns' numbers from 1."""
        return [*map(heading, self.titles)] or [str(n + 1) for n in range(len(self.columns))]

    def titles_of(self, columns: Sequence[int]) -> list[str]:
        return [(self.titles or self.headings)[column] for column in columns]


def heading(title: str) -> str:
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", title).casefold()).strip()


def from_rows(name: str, rows: list[Row], hints: Hints, *, strict: bool = False) -> Table:
    """Drop any titles above the header. With `strict`, no row may be wider than it."""
    titles: list[str] = []
    if header := _header(rows, hints):
        titles = header.cells[: max(n for n, cell in enumerate(header.cells, 1) if cell)]
        # Files that were joined repeat their header.
        rows = [
            r for r in rows if r.line > header.line and (r.cells != header.cells or not titles[1:])
        ]
    width, lacking = len(titles) or usual_width(rows), dict[int, int]()
    hints.check_cells(name, width * len(rows))
    for line, cells in rows:
        if strict and any(cells[width:]):
            raise InvalidDatasetError(
                f"{name} line {line} has more than {width} cells; quote any value that holds the "
                "delimiter"
            )
        for column in range(len(cells), width):
            cells.append("")
            if strict:
                lacking.setdefault(column, line)
    columns = [[row.cells[column] for row in rows] for column in range(width)]
    return Table(name, titles, columns, [row.line for row in rows], lacking)


def usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def known_header(rows: list[Row], hints: Hints) -> Row | None:
    """The row with the most known headings, of those that have only narrower rows above them."""
    best, most, widest, top = None, 0, 0, rows[:_TITLE_ROWS]
    for row in top:
        known = [n for n, cell in enumerate(row.cells) if hints.is_heading(heading(cell))]
        filled = sum(map(bool, row.cells))
        # A word such as "question" that recurs down its column is a label.
        recurs = len(known) == 1 and any(
            other.cells != row.cells and row.cells[known[0]] in other.cells[known[0] :][:1]
            for other in top
        )
        if len(known) > most and (filled > widest or len(known) > 1) and not recurs:
            best, most = row, len(known)
        widest = max(widest, filled)
    return best


def _header(rows: list[Row], hints: Hints) -> Row | None:
    if names_image := hints.names_image:
        first = next((n for n, row in enumerate(rows) if any(map(names_image, row.cells))), 0)
        above = [row for row in rows[:first][:_TITLE_ROWS] if _are_titles(row)]
        # A bare number may name an image too, and yet stand in a title or a header.
        sure = (n for n, r in enumerate(rows) if any("." in c and names_image(c) for c in r.cells))
        return known_header(rows[: next(sure, None)], hints) or next(reversed(above), None)
    return known_header(rows, hints) or _unknown_header(rows)


def _are_titles(row: Row) -> bool:
    return sum(map(bool, row.cells)) > 1 and all(number(cell) is None for cell in row.cells)


def _unknown_header(rows: list[Row]) -> Row | None:
    """The first full row, if it has a word above a column of numbers or of recurring labels."""
    place = next((n for n, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), None)
    if place is None or not _are_titles(rows[place]):
        return None
    for column, title in enumerate(rows[place].cells):
        below = Counter(c for row in rows[place + 1 :] for c in row.cells[column : column + 1] if c)
        recurring = 2 * len(below) <= below.total()
        if below and title not in below and (recurring or None not in map(number, below)):
            return rows[place]
    return None
