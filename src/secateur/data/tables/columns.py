"""Which columns of a table hold the texts, the labels and the splits."""

import re
from collections.abc import Sequence

from secateur.data.partition import split_named
from secateur.data.tables.labels import flag
from secateur.data.tables.numbers import number
from secateur.data.tables.table import NESTED, Table, heading
from secateur.spec.base import suggest
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

FILE = re.compile(r"(image|img|file|picture|photo)s? ?(id|name|path|file)?|path|name|id")
CLASS = re.compile(r"(class ?|gold )?(labels?|class|category|target|y) ?(name|text|id|index|idx)?")
LABEL = re.compile(
    rf"{CLASS.pattern}|(sentiment|intent|tags)( ?(name|text|id))?"
    r"|((similarity|relatedness) )?score|similarity|is duplicate|rating"
)
TEXT = re.compile(
    r"((comment|review|tweet) )?text|(text|sentence|sent|question|s|x) ?[12ab]|texts|sentences?|x"
    r"|review|comment|tweet|message|content|body|document|utterance|phrase|question|query|premise"
    r"|hypothesis|answer|passage|context"
)
_PAIR = re.compile(
    r"(.+?) ?[1a]/\1 ?[2b]|premise/hypothesis"
    r"|(query|question)/(sentence|answer|passage|document|context)"
)
_ROW_ID = re.compile(r"|(.* )?(id|idx|index)|[a-z]?id\d?|unnamed \d+|index level \d+")
_METADATA = re.compile(r"title|source|author|user(name)?|url|date|time(stamp)?|caption|prompt|text")
_SAMPLED_ROWS = 1000  # the first rows, by which a column is judged
_LONGEST_LABEL = 80  # characters, on average


def stated_labels(options: DatasetOptions) -> Sequence[str]:
    stated = options.label_column
    return [stated] if isinstance(stated, str) else stated or ()


def headed(table: Table, pattern: re.Pattern[str]) -> list[int]:
    """The columns whose heading matches `pattern`."""
    return [column for column, name in enumerate(table.headings) if pattern.fullmatch(name)]


def named_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """The columns with these headings. One that is missing or repeated is an error."""
    for title in wanted:
        if table.headings.count(name := heading(title)) > 1:
            raise InvalidDatasetError(f"{table.name} has two columns {title!r}; rename one")
        if name not in table.headings:
            hint = suggest(name, table.headings) if table.titles else "give its number, from 1"
            raise InvalidDatasetError(f"{table.name} has no column {title!r}; {hint}")
    return [table.headings.index(heading(title)) for title in wanted]


def filled(table: Table, column: int) -> list[str]:
    """Its cells. A row that lacks the column is refused, where an empty cell is not."""
    if column in table.lacking:
        raise InvalidDatasetError(
            f"{table.name} line {table.lacking[column]} has no {table.titles_of([column])[0]!r}; "
            "add it, or delete the row"
        )
    return table.columns[column]


def row_splits(table: Table, taken: Sequence[int]) -> tuple[int | None, list[str | None]]:
    """The column that is headed `split` or mostly names splits, and each row's split by it."""
    for column, cells in enumerate(table.columns):
        name, top = table.headings[column], cells[:_SAMPLED_ROWS]
        if column in taken or CLASS.fullmatch(name):
            continue
        if name == "split" or 2 * sum(bool(split_named(cell)) for cell in top) > len(top):
            splits = {cell: split_named(heading(cell)) for cell in cells}
            if odd := [cell for cell, split in splits.items() if not split]:
                raise InvalidDatasetError(
                    f"{table.name} line {table.lines[cells.index(odd[0])]} has the split "
                    f"{odd[0]!r}; write train, val or test"
                )
            return column, [splits[cell] for cell in cells]
    return None, [None] * len(table.lines)


def spare_columns(table: Table, taken: Sequence[int | None]) -> list[int]:
    """The columns that are left: not `taken`, not empty, and not row ids."""
    return [
        column
        for column, name in enumerate(table.headings)
        if column not in taken
        and (LABEL.fullmatch(name) or not _ROW_ID.fullmatch(name))
        and any(table.columns[column])
    ]


def text_columns(table: Table, options: DatasetOptions, taken: Sequence[int | None]) -> list[int]:
    """The column of texts, or the two of a pair: as stated, or else by heading and content."""
    if options.text_columns:
        return named_columns(table, options.text_columns)
    spare = [n for n in spare_columns(table, taken) if not LABEL.fullmatch(table.headings[n])]
    wordy = [n for n in spare if _holds_words(table.columns[n])]
    found = [n for n in headed(table, TEXT) if n in wordy or not any(table.columns[n])]
    found = found or [n for n in wordy if not wordy[1:] or _holds_prose(table.columns[n])]
    if not found and not table.titles:  # labels recur
        found = [n for n in wordy if 2 * len({*table.columns[n]}) > len(table.lines)]
    for order in (found, found[::-1]):
        if len(found) == 1 or _PAIR.fullmatch("/".join(table.headings[n] for n in order)):
            return order
    if len(found) == 2 and not table.titles:
        return found
    raise InvalidDatasetError(
        f"{table.name}: it is unclear which of the columns "
        f"{listed(table.titles_of(found or range(len(table.columns))))} holds the text; "
        "state `text_columns`: one heading, or the two of a pair"
    )


def is_about_rows(table: Table, column: int) -> bool:
    """Whether its heading says that it describes the samples, and does not label them."""
    return bool(_METADATA.fullmatch(table.headings[column]))


def could_be_labels(table: Table, column: int) -> bool:
    """Whether a column may hold labels: it is not metadata, prose, nested JSON or row ids."""
    cells = table.columns[column]
    if is_about_rows(table, column) or any(map(NESTED.fullmatch, cells[:_SAMPLED_ROWS])):
        return False
    whole = all(cell.isdecimal() or number(cell) is None for cell in cells[:_SAMPLED_ROWS])
    return not _holds_prose(cells) and not (whole and len({*cells}) == len(cells) > 3)


def one_label(table: Table, found: list[int], *, by_heading: bool) -> list[int]:
    """The label's columns among `found`. Several must say the same, or each flag one class."""
    if len(found) < 2:
        return found
    rows = set(zip(*(table.columns[column] for column in found), strict=True))
    if by_heading and all(len({*column}) == len(rows) for column in zip(*rows, strict=True)):
        return found[:1]  # they map one to one, as a class's number and its name do
    cells = {cell for row in rows for cell in row} - {"", "-1"}
    if table.titles and not by_heading and None not in map(flag, cells):
        return found
    raise InvalidDatasetError(
        f"{table.name} has several columns that could be the label "
        f"({listed(table.titles_of(found))}); state `label_column`, or layout='unlabelled'"
    )


def _holds_words(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:_SAMPLED_ROWS] if cell]
    return 2 * sum(number(cell) is None for cell in filled) >= len(filled)


def _holds_prose(cells: list[str]) -> bool:
    """Whether cells are running text: long, or mostly distinct and with spaces.

    Any text that is not ASCII counts as having spaces, since some scripts use none.
    """
    filled = [cell for cell in cells[:_SAMPLED_ROWS] if cell]
    wordy = {c for c in filled if (" " in c or not c.isascii()) and number(c) is None}
    return 2 * len(wordy) > len(filled) or sum(map(len, filled)) > _LONGEST_LABEL * len(filled)
