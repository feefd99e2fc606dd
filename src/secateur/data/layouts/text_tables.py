"""Parsing a file of texts into rows: CSV, TSV, JSON Lines or plain lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from secateur.data.layouts.sheet import Row, heading
from secateur.data.layouts.targets import number
from secateur.spec.errors import InvalidDatasetError

_DELIMITERS = "\t,;|"
_TITLE_ROWS = 20  # how far down a header is looked for
_LONGEST_CELL = 2**30
_REGULAR = 0.8
"""The share of rows that a delimiter must cut alike, for a file with no known header."""

IsKnown = Callable[[str], bool]
"""Whether a heading is a usual one, or one that the user has named."""


@dataclass(frozen=True)
class Table:
    name: str
    titles: list[str]
    """The column names as they are written. Empty if the file has no header."""
    rows: list[Row]

    @cached_property
    def headings(self) -> list[str]:
        return [heading(title) for title in self.titles]

    @cached_property
    def width(self) -> int:
        return len(self.titles) or _usual_width(self.rows)

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.rows]


def parse_table(name: str, text: str, is_known: IsKnown) -> Table:
    text = io.StringIO(text.lstrip("\ufeff").rstrip("\x1a"), newline=None).read()
    if name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return from_records(name, _records(name, text))
    plain = name.lower().endswith(".txt")
    lines = [Row(n, [line.strip()]) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    readings = [_cut(text, each) for each in ("\t" if plain else _DELIMITERS) if each in text]
    rows, error = max(readings, key=lambda r: _merit(r[0], is_known), default=(lines, None))
    if _merit(rows, is_known) < (0, _REGULAR) or _is_one_column(rows, is_known):
        rows, error = _cut(text, "\0")  # one column, which a spreadsheet still quotes
        rows, error = (lines, None) if plain or error else (rows, None)
    if error:
        raise InvalidDatasetError(f"{name} {error}; check its quotes")
    table = _with_header(name, rows, is_known)
    for row in table.rows:
        if any(row.cells[table.width :]):
            raise InvalidDatasetError(
                f"{name} line {row.line} has more than {table.width} cells; quote any text that "
                "holds the delimiter"
            )
    return table


def from_records(name: str, records: Iterable[tuple[int, Any]]) -> Table:
    """From numbered JSON values: objects, or bare strings."""
    objects = [(n, each if isinstance(each, Mapping) else {"text": each}) for n, each in records]
    titles = list(dict.fromkeys(key for _, each in objects for key in each))
    rows = [Row(n, [_cell(each.get(title)) for title in titles]) for n, each in objects]
    return Table(name, titles, rows)


def _records(name: str, text: str) -> list[tuple[int, Any]]:
    """The items of one JSON array, or values one after another."""
    decoder, records, line, end = json.JSONDecoder(), [], 1, 0
    try:
        while found := re.compile(r"\S").search(text, end):
            value, after = decoder.raw_decode(text, found.start())
            records.append((line + text.count("\n", end, found.start()), value))
            line, end = line + text.count("\n", end, after), after
    except (ValueError, RecursionError) as error:
        raise InvalidDatasetError(f"{name} is not valid JSON ({error}); repair it") from None
    whole = len(records) == 1 and isinstance(records[0][1], list)
    return list(enumerate(records[0][1], 1)) if whole else records


def _cell(value: Any) -> str:
    if isinstance(value, str):  # JSON can spell half of an emoji, which no tokenizer takes
        return value.encode(errors="replace").decode().strip()
    return "" if value is None or value != value else json.dumps(value, ensure_ascii=False)


def _cut(text: str, delimiter: str) -> tuple[list[Row], str | None]:
    """The rows, and what is wrong with their quotes."""
    rows, error = _read(text, delimiter, csv.QUOTE_MINIMAL)
    if delimiter != "\t" or '"' not in text:
        return rows, error
    # Most TSV files quote nothing. A writer that does never leaves a quote in a bare cell.
    bare, _ = _read(text, delimiter, csv.QUOTE_NONE)
    regular = len({len(row.cells) for row in bare if len(row.cells) > 1}) == 1
    whole_lines = regular and all(len(row.cells) > 1 for row in bare[len(bare) // 2 :])
    inner = any('"' in cell and cell[0] != '"' for row in bare for cell in row.cells)
    merged = sum(len(row.cells) > 1 for row in bare) > sum(len(row.cells) > 1 for row in rows)
    unquoted = error or (whole_lines and merged) or (inner and len(bare) == len(rows))
    return (bare, None) if unquoted else (rows, None)


def _read(text: str, delimiter: str, quoting: Any) -> tuple[list[Row], str | None]:
    reader = csv.reader(
        io.StringIO(text.replace("\0", "")),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    rows, line, limit = [], 1, csv.field_size_limit(_LONGEST_CELL)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        return rows, f"line {line} is not valid CSV ({error})"
    finally:
        csv.field_size_limit(limit)
    return rows, None


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def _merit(rows: list[Row], is_known: IsKnown) -> tuple[int, float]:
    """The known headings that a delimiter shows, then the share of rows that it cuts alike."""
    header, width = _known_header(rows, is_known), _usual_width(rows)
    known = 0 if header is None else sum(is_known(heading(cell)) for cell in header.cells)
    return known, sum(len(row.cells) == width > 1 for row in rows) / max(len(rows), 1)


def _is_one_column(rows: list[Row], is_known: IsKnown) -> bool:
    header = _known_header(rows, is_known)
    return header is not None and len(header.cells) == 1 and _merit(rows, is_known)[1] < 1


def _known_header(rows: list[Row], is_known: IsKnown) -> Row | None:
    """The row with the most known headings, of those that have only narrower rows above them."""
    best, most, widest = None, 0, 0
    for row in rows[:_TITLE_ROWS]:
        filled, known = sum(map(bool, row.cells)), sum(is_known(heading(c)) for c in row.cells)
        if known > most and (filled > widest or known > 1):
            best, most = row, known
        widest = max(widest, filled)
    return best


def _with_header(name: str, rows: list[Row], is_known: IsKnown) -> Table:
    header = _known_header(rows, is_known) or _unknown_header(rows)
    if header is None:
        return Table(name, [], rows)
    body = [row for row in rows if row.line > header.line]
    if len(header.cells) > 1:  # files that were joined repeat their header
        body = [row for row in body if row.cells != header.cells]
        body = body[:-1] if body and _is_total(body[-1]) else body
    return Table(name, header.cells, body)


def _is_total(row: Row) -> bool:
    """Whether it is the sum that a spreadsheet has under its numbers."""
    first, *rest = filter(None, row.cells)
    return heading(first) in ("total", "grand total", "sum") and None not in map(number, rest)


def _unknown_header(rows: list[Row]) -> Row | None:
    """The first full row, if it has a word above a column of numbers or of recurring labels."""
    width = _usual_width(rows)
    place = next((n for n, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), None)
    if place is None or any(number(cell) is not None for cell in rows[place].cells):
        return None
    for column in range(width):
        below = Counter(row[column] for row in rows[place + 1 :] if row[column])
        numbers = all(number(cell) is not None for cell in below)
        if below and rows[place][column] not in below and (numbers or min(below.values()) > 1):
            return rows[place]
    return None
