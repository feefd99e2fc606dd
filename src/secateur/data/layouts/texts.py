"""The text layout: tables or lines of texts, or a folder of text files for each class."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from secateur.data import images
from secateur.data.dataset import Contents, Remarks
from secateur.data.layouts import chats, questions, retrieval, tagged
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.partition import ORDER, split_named, split_of_table
from secateur.data.survey import Survey
from secateur.data.tables import columns
from secateur.data.tables.files import KINDS, has_suffix, read_tables
from secateur.data.tables.labels import Cells, Entry, LabelReader
from secateur.data.tables.numbers import number
from secateur.data.tables.records import from_value
from secateur.data.tables.table import NESTED, Hints, Table, heading
from secateur.data.texts import MARGINS, Texts, objects
from secateur.settings import Settings
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_LIST = re.compile(r"""\[(["'].*["']|[\d, ]+)\]""")
_STRUCTURED = questions, tagged, retrieval  # each gives None for tables that are not its own
_TOTALS = "total", "grand total", "sum"
_NOT_DATA = re.compile(r"readme|licen[cs]e|copying|notice|submission|(^|_)(info|dict|meta\w*)$")


def read_texts(survey: Survey) -> Contents | None:
    if (survey.images and survey.options.layout not in ("text", "retrieval")) or not (
        names := _data_files(survey)
    ):
        return None
    if contents := _in_class_folders(names, survey):
        return contents
    if (by_name := [name for name in names if split_of_table(name)]) and by_name != names:
        others = sorted({*names} - {*by_name})
        survey.remarks.notes.append(f"Left out, as they name no split: {listed(others)}.")
    hints, tables = _hints(survey.options, survey.tree.settings), []
    for name in by_name or names:
        survey.use(name)
        tables += read_tables(name, survey, hints)
    return _from_tables(tables, listed(by_name or names), survey.options, survey.remarks)


def are_texts(given: object) -> bool:
    """Whether it is a list of texts, pairs or records, columns with texts, or such by split."""
    if isinstance(given, Mapping):
        labels = re.compile(r"\b(ys?|labels?|targets?|class(es)?|names?)\b")
        return any(are_texts(x) for key, x in given.items() if not labels.search(heading(str(key))))
    if not isinstance(given, list | tuple | np.ndarray) or getattr(given, "ndim", 1) not in (1, 2):
        return False
    first = next(iter(given), None)
    if isinstance(first, Mapping) and not first.keys().isdisjoint(chats.HEADINGS):
        return True
    cells = first.values() if isinstance(first, Mapping) else [first]
    if isinstance(first, Mapping) and are_texts(first):  # a record of lists of words
        return True
    return any(isinstance(c, str) for c in (first if isinstance(first, list | tuple) else cells))


def from_texts(
    given: Any, options: DatasetOptions, settings: Settings, remarks: Remarks
) -> Contents:
    """From whatever `are_texts` accepts."""
    tables = from_value("the dataset", given, _hints(options, settings))
    return _from_tables([t for t in tables if t.lines], "the dataset", options, remarks)


def _hints(options: DatasetOptions, settings: Settings) -> Hints:
    stated = {*map(heading, (*(options.text_columns or ()), *columns.stated_labels(options)))}
    stated = {name for name in stated if not name.isdecimal()}  # those count headless columns
    known = [columns.TEXT, columns.LABEL, *(h for each in _STRUCTURED for h in each.HEADINGS)]
    return Hints(settings, lambda h: h in stated or any(each.fullmatch(h) for each in known))


def _data_files(survey: Survey) -> list[str]:
    """Those of the first kind that there is, and of later kinds for the splits that it lacks."""
    names = [*survey.others]
    if len(names) > 1:
        names = [name for name in names if not _NOT_DATA.search(PurePosixPath(name).stem.lower())]
    found: list[str] = []
    for kind in KINDS:
        have, own = {*map(split_of_table, found)}, [n for n in names if has_suffix(n, kind)]
        if found:
            firsts = {name: re.split(r"[.-]", PurePosixPath(name).name)[0] for name in own}
            own = [
                n for n in own if None not in have and split_named(firsts[n]) not in {*have, None}
            ]
        found += own
    return found


def _in_class_folders(names: list[str], survey: Survey) -> Contents | None:
    """One text in each file, as IMDB's reviews are kept."""
    files = {name: survey.others[name] for name in names if name.lower().endswith(".txt")}
    groups = by_split(folders_of(files), Remarks()) if files else {}
    found = [
        (survey.tree.names[file], path[0], split)
        for split, folders in groups.items()
        for file, path in folders.items()
        if path
    ]
    if not 2 <= len({label for _, label, _ in found}) <= len(found) / 2:
        return None
    reader, texts = LabelReader(survey.options, survey.remarks), list[Cells]()
    for name, label, split in found:
        survey.use(name)
        texts.append((survey.read_text(name).strip(),))
        known = survey.options.layout != "unlabelled" and label != "unsup"  # IMDB's unlabelled
        reader.entries.append(Entry((label,) * known, split, name, 1))
    return _contents(texts, reader)


def _from_tables(
    tables: list[Table], name: str, options: DatasetOptions, remarks: Remarks
) -> Contents:
    if not tables:
        raise InvalidDatasetError(f"{name} holds no texts; put one on each line")
    if conversations := chats.read_chats(tables, options):
        return conversations
    for layout in _STRUCTURED:
        if contents := layout.from_tables(tables, options, remarks):
            return contents
    stated = columns.stated_labels(options)
    wanted = {*map(heading, stated)}
    # One table may lack the labels, as a competition's test set does.
    if not any(wanted <= {*table.headings} for table in tables):
        columns.named_columns(tables[0], stated)
    guess = not any(columns.headed(table, columns.LABEL) for table in tables)
    reader, texts, margins = LabelReader(options, remarks), list[Cells](), list[str]()
    for table in tables:
        labels = columns.named_columns(table, stated) if wanted <= {*table.headings} else []
        split_column, splits = columns.row_splits(table, labels)
        own = columns.text_columns(table, options, [*labels, split_column])
        _check_texts(table, own)
        if texts and len(own) != len(texts[0]):
            raise InvalidDatasetError(
                f"of {name}, some hold pairs and some single texts; state `text_columns`"
            )
        if not stated and options.layout != "unlabelled":
            labels = _label_columns(table, [*own, split_column], guess or not table.titles, remarks)
        texts += zip(*(table.columns[column] for column in own), strict=True)
        if table.margins:  # its first line follows the last of another file
            margins += ["\n" + table.margins[0], *table.margins[1:]]
        rows = zip(reader.cells_of(table, labels), splits, table.lines, strict=True)
        reader.entries += [
            Entry(cells, split or table.split or "train", table.name, line)
            for cells, split, line in rows
        ]
    return _contents(texts, reader, margins if len(margins) == len(texts) else ())


def _label_columns(
    table: Table, taken: list[int | None], guess: bool, remarks: Remarks
) -> list[int]:
    spare = columns.spare_columns(table, taken)
    if headed := [n for n in columns.headed(table, columns.LABEL) if n in spare]:
        return columns.one_label(table, headed, by_heading=True)
    found = [n for n in spare if guess and columns.could_be_labels(table, n)]
    if len(found) == 1 and table.titles:
        remarks.notes.append(
            f"The column {table.titles[found[0]]!r} is taken for the labels. If it is not, state "
            "layout='unlabelled'."
        )
    return columns.one_label(table, found, by_heading=False)


def _check_texts(table: Table, texts: list[int]) -> None:
    """Refuse what would otherwise pass for texts."""
    first, *rest = [*filter(None, (column[-1] for column in table.columns))] or [""]
    if rest and heading(first) in _TOTALS and None not in map(number, rest):
        raise InvalidDatasetError(f"{table.name} line {table.lines[-1]} is a total; delete it")
    for column, title in zip(texts, table.titles_of(texts), strict=True):
        if not (filled := [cell for cell in columns.filled(table, column) if cell]):
            problem = f"has no texts: the column {title!r} is empty; state other `text_columns`"
        elif all(cell.lower().endswith(images.SUFFIXES) for cell in filled):
            problem = "names images, and there are none; add them"
        elif all(NESTED.fullmatch(cell) or _LIST.fullmatch(cell) for cell in filled):
            problem = f"has lists or objects in the column {title!r}; give plain texts"
        else:
            continue
        raise InvalidDatasetError(f"{table.name} {problem}")


def _contents(texts: list[Cells], reader: LabelReader, margins: Sequence[str] = ()) -> Contents:
    labels, members = reader.read(), defaultdict(list)
    for place, entry in enumerate(reader.entries):
        members[entry.split].append(place)
    numbers = [number(name) for name in labels.classes]
    whole = Texts(
        inputs=np.array(texts, object), named={MARGINS: objects(margins)} if margins else {}
    )
    if numbers and None not in numbers and not labels.task:
        whole = replace(whole, class_numbers=np.array(numbers))
    splits = {
        split: labels.attach(whole.take(np.array(own)), own, reader.remarks)
        for split in ORDER
        if (own := members[split])
    }
    return Contents(splits, labels.classes, task=labels.task)
