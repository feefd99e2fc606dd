"""Which columns of a table hold the texts, the labels and the splits."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from secateur.data.layouts.sheet import heading
from secateur.data.layouts.targets import flag, number
from secateur.data.layouts.text_tables import Table
from secateur.spec.base import suggest
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_TEXT = re.compile(
    r"((comment|review|tweet) )?text|(text|sentence|sent|question|s|x) ?[12ab]|texts|sentences?|x"
    r"|review|comment|tweet|message|content|body|document|utterance|phrase|question|query|premise"
    r"|hypothesis|answer|passage"
)
_PAIR = re.compile(
    r"(.+?) ?[1a]/\1 ?[2b]|premise/hypothesis|(query|question)/(sentence|answer|passage|document)"
)
_LABEL = re.compile(
    r"(class |gold )?(labels?|class|category|target|y|sentiment|intent|tags)( ?(name|text|id))?"
    r"|((similarity|relatedness) )?score|similarity|is duplicate|rating"
)
_ROW_NAME = re.compile(r"|(.* )?(id|idx|index)|[a-z]?id\d?|unnamed \d+|split")
_SAMPLE = 1000


class Columns(NamedTuple):
    texts: list[int]
    labels: list[int]
    split: int | None


def is_known(options: DatasetOptions, name: str) -> bool:
    stated = map(heading, (*(options.text_columns or ()), *_stated_labels(options)))
    return bool(_TEXT.fullmatch(name) or _LABEL.fullmatch(name)) or name in stated


def find_columns(table: Table, options: DatasetOptions) -> Columns:
    """A table that lacks the stated labels is unlabelled, as a competition's test set is."""
    names = table.headings or [str(place + 1) for place in range(table.width)]
    wanted = [heading(name) for name in _stated_labels(options)]
    labels = [names.index(name) for name in wanted] if {*wanted} <= {*names} else []
    spare = [n for n, name in enumerate(names) if n not in labels and not _ROW_NAME.fullmatch(name)]
    spare = [n for n in spare if any(table.column(n)) or _TEXT.fullmatch(names[n])]
    if options.text_columns:
        texts = [_place(table, names, name) for name in options.text_columns]
    else:
        texts = _text_columns(table, names, spare)
    if len(texts) > 2:
        raise InvalidDatasetError("text_columns: give one column, or the two of a pair")
    if empty := [n for n in texts if not any(table.column(n))]:
        raise InvalidDatasetError(
            f"{table.name}: the column {listed(_titles(table, empty))} is empty; fill it, or state "
            "other `text_columns`"
        )
    if not wanted and options.layout != "unlabelled":
        labels = _label_columns(
            table, names, [n for n in spare if n not in texts and any(table.column(n))]
        )
    return Columns(texts, labels, names.index("split") if "split" in names else None)


def _stated_labels(options: DatasetOptions) -> Sequence[str]:
    stated = options.label_column
    return [stated] if isinstance(stated, str) else stated or ()


def _place(table: Table, names: list[str], wanted: str) -> int:
    if heading(wanted) not in names:
        hint = suggest(heading(wanted), names) if table.titles else "give its number, from 1"
        raise InvalidDatasetError(f"{table.name} has no column {wanted!r}; {hint}")
    return names.index(heading(wanted))


def _text_columns(table: Table, names: list[str], spare: list[int]) -> list[int]:
    wordy = [n for n in spare if not _LABEL.fullmatch(names[n]) and _holds_words(table, n)]
    headed = [n for n in wordy if _TEXT.fullmatch(names[n])]
    found = headed or ([n for n in wordy if _holds_prose(table, n)] if wordy[1:] else wordy)
    for order in (found, found[::-1]):
        if len(found) == 1 or _PAIR.fullmatch("/".join(names[n] for n in order)):
            return order
    if len(found) == 2 and not table.titles:
        return found
    columns = listed(_titles(table, found or [*range(table.width)]))
    raise InvalidDatasetError(
        f"{table.name}: it is unclear which of the columns {columns} holds the text; "
        "state `text_columns`: one heading, or the two of a pair"
    )


def _label_columns(table: Table, names: list[str], spare: list[int]) -> list[int]:
    headed = [n for n in spare if _LABEL.fullmatch(names[n])]
    found = headed or [n for n in spare if not _holds_prose(table, n) and not _counts(table, n)]
    rows = {tuple(row[n] for n in found) for row in table.rows}
    if len(found) < 2:
        return found
    if headed and all(len({*column}) == len(rows) for column in zip(*rows, strict=True)):
        return found[:1]  # they map one to one, as a class's number and its name do
    if table.titles and all(flag(cell or "0") is not None for row in rows for cell in row):
        return found
    raise InvalidDatasetError(
        f"{table.name} has several columns that could be the label "
        f"({listed(_titles(table, found))}); state `label_column`, or layout='unlabelled'"
    )


def _titles(table: Table, columns: list[int]) -> list[str]:
    return [table.titles[n] if table.titles else str(n + 1) for n in columns]


def _holds_words(table: Table, column: int) -> bool:
    cells = [cell for cell in table.column(column)[:_SAMPLE] if cell]
    return 2 * sum(number(cell) is None for cell in cells) >= len(cells)


def _holds_prose(table: Table, column: int) -> bool:
    """Labels recur, and names of rows have no spaces. Some scripts have none either."""
    cells = [cell for cell in table.column(column)[:_SAMPLE] if cell]
    return 2 * len({cell for cell in cells if " " in cell or not cell.isascii()}) > len(cells)


def _counts(table: Table, column: int) -> bool:
    """Whether it numbers or names the rows."""
    cells = table.column(column)
    whole = all(cell.isdecimal() or number(cell) is None for cell in cells)
    return whole and len({*cells}) == len(cells) > 3
