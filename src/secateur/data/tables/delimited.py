"""CSV, TSV and plain lines.

Python's `csv` cuts the cells, because its strict mode names the line of an unclosed quote. The
readers of pyarrow, pandas and DuckDB can join or drop the rows after one without a word.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from secateur.data.tables.table import (
    Hints,
    Row,
    Table,
    from_rows,
    heading,
    known_header,
    usual_width,
)
from secateur.spec.errors import InvalidDatasetError

_SAMPLE = 200  # rows that the delimiter is chosen by
_REGULAR = 0.8  # the share of them that it must cut alike, where no heading is known
_NO_DELIMITER = "\0"
_LINE = re.compile(r"\S(?:.*\S)?")


def from_delimited(name: str, text: str, hints: Hints, *, plain: bool) -> list[Table]:
    """Empty if the table is to name images and names none. A `plain` file has only tabs."""
    text = io.StringIO(text.replace("\0", ""), newline=None).read()
    limit = csv.field_size_limit(len(text) + 1)
    try:
        delimiter, width = _delimiter(name, text, hints, plain)
        hints.check_cells(name, width * text.count("\n"))
        if delimiter == _NO_DELIMITER and hints.names_image:
            return []
        rows = _cut(name, text, delimiter, plain)
    finally:
        csv.field_size_limit(limit)
    table = from_rows(name, rows, hints, strict=True)
    if plain and delimiter == _NO_DELIMITER:
        return [replace(table, margins=_LINE.split(text)[len(rows) - len(table.lines) : -1])]
    return [replace(table, semicolons=delimiter == ";")]


def _delimiter(name: str, text: str, hints: Hints, plain: bool) -> tuple[str, int]:
    """The one that shows the most images, then known headings, then rows of one width."""
    best, most = (_NO_DELIMITER, 1), (0, 0, _REGULAR - 1e-9)
    for each in "\t" if plain else "\t;,|" + " " * bool(hints.names_image):
        if each not in text:
            continue
        rows, images = list(islice(_rows(name, text, each), _SAMPLE)), 0
        header, width = known_header(rows, hints), usual_width(rows)
        if names_image := hints.names_image:
            wide = (row.cells for row in _rows(name, text, each) if len(row.cells) > 1)
            images = len([*islice((c for c in wide if any(map(names_image, c))), _SAMPLE)])
        titles = header.cells if header else []
        known = sum(hints.is_heading(heading(title)) for title in titles)
        regular = sum(len(row.cells) == width > 1 for row in rows) / max(len(rows), 1)
        if (images or not names_image) and (images, known, regular) > most:
            one_column = len(titles) == 1 and not images
            best = (_NO_DELIMITER, 1) if one_column else (each, width)
            most = images, known, regular
    return best


def _cut(name: str, text: str, delimiter: str, plain: bool) -> list[Row]:
    """A TSV file or a single column may leave its quotes bare; any other must close them."""
    if delimiter not in ("\t", _NO_DELIMITER) or '"' not in text:
        return list(_rows(name, text, delimiter, strict=True))
    bare = list(_rows(name, text, delimiter, quoting=csv.QUOTE_NONE))
    try:
        quoted = list(_rows(name, text, delimiter, strict=True))
    except InvalidDatasetError:
        return bare
    if delimiter == _NO_DELIMITER:
        return bare if plain else quoted
    # A writer that quotes never leaves a quote in a bare cell, nor quotes across whole rows.
    widths = [len(row.cells) for row in bare if len(row.cells) > 1]
    whole = len({*widths}) == 1 and all(len(row.cells) > 1 for row in bare[len(bare) // 2 :])
    joined = len(widths) > sum(len(row.cells) > 1 for row in quoted)
    inner = any('"' in cell and cell[0] != '"' for row in bare for cell in row.cells)
    return bare if (whole and joined) or (inner and len(bare) == len(quoted)) else quoted


def _rows(name: str, text: str, delimiter: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidDatasetError(
            f"{name} line {line} is not valid CSV ({error}); close its quote"
        ) from None
