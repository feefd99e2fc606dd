"""Parsing a CSV file whose rows name images, with its delimiter and header inferred."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Self

from secateur.data.images import SUFFIXES
from secateur.data.layouts.paths import unwrapped
from secateur.spec.errors import InvalidDatasetError

_DELIMITERS = ",;\t| "
_SAMPLE = 1000
_FILE_HEADING = re.compile(r"(image|img|file|picture|photo)s? ?(id|name|path|file)?|path|name|id")
_NUMBER = re.compile(r"\+?\d{1,30}([.,]\d\d?|\.\d+(?=e))?(e\+\d\d?)?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a\0"))


class ImageIndex:
    """Finds images by a name, with or without its extension and some or all of its folders."""

    def __init__(self, images: Mapping[str, int]) -> None:
        self._tails: dict[str, list[int]] = defaultdict(list)
        self._numbers: dict[int | None, list[int]] = defaultdict(list)
        for name, file in images.items():
            parts = _plain(name).split("/")
            for start in range(len(parts)):
                tail = "/".join(parts[start:])
                self._tails[tail].append(file)
                self._tails[tail.rpartition(".")[0]].append(file)
            # A spreadsheet turns the name 007 into 7, or 7.0.
            if (number := whole_number(parts[-1].rpartition(".")[0])) is not None:
                self._numbers[number].append(file)
        self._whole = {_plain(name): file for name, file in unwrapped(images).items()}

    def find(self, cell: str) -> list[int]:
        parts = [part for part in re.split(r"[\\/]", _plain(cell)) if part != "."]
        if found := self._tails.get("/".join(parts)) or self._numbers.get(whole_number(cell)):
            return found
        # A path from another machine. Only folders above the dataset's own may be dropped, or a
        # missing cat/1.png would find dog/1.png.
        tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return next(([self._whole[tail]] for tail in tails if tail in self._whole), [])


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    name: str
    titles: list[str]
    """The column names as they are written. Empty if the file has no header."""
    rows: list[Row]
    files: int
    """The column that names the images."""

    @cached_property
    def headings(self) -> list[str]:
        return [heading(title) for title in self.titles]

    @classmethod
    def parse(cls, name: str, text: str, index: ImageIndex) -> Self | None:
        """Parse a sheet, or return None if no column names the images."""
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
        delimiter = max(_DELIMITERS, key=lambda each: _delimiter_score(text, each, index))
        try:
            rows = list(_rows(text, delimiter))
        except csv.Error as error:
            raise InvalidDatasetError(
                f"{name} is not valid CSV ({error}); check its quotes"
            ) from None
        files = _file_column(rows, index)
        if files is None:
            return None
        first = next(place for place, row in enumerate(rows) if index.find(row[files]))
        above = [row for row in rows[:first] if _could_be_header(row, files)]
        known = [row for row in above if _FILE_HEADING.fullmatch(heading(row[files]))]
        if not above:
            return cls(name, [], rows[first:], files)
        header = (known or above)[-1]
        body = [row for row in rows if row.line > header.line and row.cells != header.cells]
        return cls(name, header.cells, body, files)


def heading(cell: str) -> str:
    return re.sub(r"[\W_]+", " ", _plain(cell)).strip()


def whole_number(cell: str) -> int | None:
    """Parse an integer written as 3, 03, 3.0, 3,00 or 3E+00. 3,000 is ambiguous, and gives None."""
    if not _NUMBER.fullmatch(cell := _plain(cell)):
        return None
    value = Decimal(cell.replace(",", "."))
    return int(value) if value == value.to_integral_value() else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            yield Row(reader.line_num, stripped)


def _delimiter_score(text: str, delimiter: str, index: ImageIndex) -> int:
    """How many rows name an image beside some other value, if cut by this delimiter."""
    if delimiter not in text:
        return 0
    count = 0
    try:
        for row in _rows(text, delimiter):
            count += len(row.cells) > 1 and any(map(index.find, row.cells))
            if count == _SAMPLE:
                break
    except csv.Error:
        pass
    return count


def _file_column(rows: list[Row], index: ImageIndex) -> int | None:
    """The column that best matches the images' names. Row numbers and labels may match too."""
    found: dict[int, set[str]] = defaultdict(set)
    for row in rows:
        for column, cell in enumerate(row.cells):
            if index.find(cell):
                found[column].add(cell)

    def merit(column: int) -> tuple[bool, bool, int]:
        extension = any(cell.lower().endswith(SUFFIXES) for cell in found[column])
        headed = any(_FILE_HEADING.fullmatch(heading(row[column])) for row in rows[:_SAMPLE])
        return extension, headed, len(found[column])

    return max(sorted(found), key=merit, default=None)


def _could_be_header(row: Row, files: int) -> bool:
    """Whether a row may be the header, and not a title or a row whose image is missing."""
    cell = row[files]
    named = bool(cell) and not cell.lower().endswith(SUFFIXES) and whole_number(cell) is None
    return named and (sum(map(bool, row.cells)) > 1 or bool(_FILE_HEADING.fullmatch(heading(cell))))
