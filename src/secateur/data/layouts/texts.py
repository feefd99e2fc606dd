"""The text layout: tables or lines of texts, or a folder of text files for each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from secateur.data import images
from secateur.data.classes import unite
from secateur.data.dataset import Contents, Remarks
from secateur.data.layouts import table as labelling
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.layouts.sheet import heading
from secateur.data.layouts.table import Entry
from secateur.data.layouts.targets import Targets, number, of_column, of_columns
from secateur.data.layouts.text_columns import find_columns, is_known
from secateur.data.layouts.text_tables import Table, from_records, parse_table
from secateur.data.samples import Samples
from secateur.data.splits import ORDER, split_named, split_within
from secateur.data.survey import Survey
from secateur.data.texts import Texts
from secateur.data.tree import LoneFile
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

# Where there are files of an earlier kind, those of the later kinds are notes and metadata.
_KINDS = ((".csv", ".tsv", ".jsonl", ".ndjson"), (".txt",), (".json",))
SUFFIXES = tuple(suffix for kind in _KINDS for suffix in kind)
_NOT_DATA = re.compile(r"readme|licen[cs]e|copying|notice|submission|(^|_)(info|dict|meta\w*)$")
_HIDDEN_LABEL = "-1"  # of every row in GLUE's test sets


class Record(NamedTuple):
    texts: tuple[str, ...]
    entry: Entry


def read_texts(survey: Survey) -> Contents | None:
    if survey.images and survey.options.layout != "text":
        return None
    names = [*survey.others]
    if not isinstance(survey.tree, LoneFile):
        names = [name for name in names if not _NOT_DATA.search(PurePosixPath(name).stem.lower())]
    kinds = ([n for n in names if n.lower().endswith(kind)] for kind in _KINDS)
    if not (names := next(filter(None, kinds), [])):
        return None
    if records := _in_class_folders(names, survey):
        return _contents(records, [""], survey.options, survey.remarks)
    names = [name for name in names if _split_of(name)] or names
    known = partial(is_known, survey.options)
    tables = [parse_table(name, survey.read_text(name), known) for name in names]
    for name in names:
        survey.use(name)
    return _from_tables(tables, survey.options, survey.remarks)


def are_texts(given: object) -> bool:
    """Whether it is a list of texts or records, columns with texts, or such by split."""
    if isinstance(given, Mapping):
        return any(are_texts(each) for key, each in given.items() if not _are_labels(key))
    if not isinstance(given, list | tuple | np.ndarray) or np.ndim(given[:1]) != 1:
        return False
    first = next(iter(given), None)
    return isinstance(first, str) or (
        isinstance(first, Mapping) and any(isinstance(each, str) for each in first.values())
    )


def from_texts(given: Any, options: DatasetOptions, remarks: Remarks) -> Contents:
    """From whatever `are_texts` accepts."""
    by_name = isinstance(given, Mapping) and all(split_named(str(key)) for key in given)
    tables = []
    for name, rows in (given if by_name else {"the dataset": given}).items():
        if isinstance(rows, Mapping):
            if len({*map(len, rows.values())}) > 1:
                raise InvalidDatasetError(f"the columns of {name} differ in length; even them")
            columns = (np.asarray(column, dtype=object).tolist() for column in rows.values())
            rows = [dict(zip(rows, row, strict=True)) for row in zip(*columns, strict=True)]
        tables.append(from_records(name, enumerate(rows, 1)))
    return _from_tables(tables, options, remarks)


def _are_labels(key: object) -> bool:
    return bool(re.search(r"\b(ys?|labels?|targets?|class(es)?|names?)\b", heading(str(key))))


def _split_of(name: str) -> str | None:
    path = PurePosixPath(name)
    return split_within(path.stem) or split_named(path.parent.name)


def _in_class_folders(names: list[str], survey: Survey) -> list[Record]:
    """One text in each file, as IMDB's reviews are kept. Empty for any other arrangement."""
    files = {name: survey.others[name] for name in names if name.lower().endswith(".txt")}
    groups = by_split(folders_of(files), Remarks()) if files else {}
    found = [
        (survey.tree.names[file], path[0], split)
        for split, folders in groups.items()
        for file, path in folders.items()
        if path
    ]
    if not 2 <= len({label for _, label, _ in found}) <= len(found) / 2:
        return []
    records = []
    for name, label, split in found:
        survey.use(name)
        cells = () if survey.options.layout == "unlabelled" else (label,)
        records.append(Record((survey.read_text(name).strip(),), Entry(cells, split, name)))
    return records


def _from_tables(tables: list[Table], options: DatasetOptions, remarks: Remarks) -> Contents:
    records: list[Record] = []
    titles: list[str] = []
    for table in (table for table in tables if table.rows):
        texts, labels, splits = find_columns(table, options)
        own = [table.titles[column] if table.titles else "" for column in labels]
        titles = titles or own
        if len(own) > 1 or (own and len(titles) > 1):
            if sorted(map(heading, own)) != sorted(map(heading, titles)):
                raise InvalidDatasetError(f"{table.name} needs the label columns {listed(titles)}")
            labels = [table.headings.index(heading(title)) for title in titles]
        if records and len(texts) != len(records[0].texts):
            raise InvalidDatasetError(
                f"of {listed([each.name for each in tables])}, some hold pairs and some single "
                "texts; state `text_columns`"
            )
        if all(cell.lower().endswith(images.SUFFIXES) for cell in table.column(texts[0])):
            raise InvalidDatasetError(f"{table.name} names images, and there are none; add them")
        hidden = all(cell == _HIDDEN_LABEL for column in labels for cell in table.column(column))
        records += _records(table, texts, [] if hidden else labels, splits)
    names = listed([table.name for table in tables])
    if not records:
        raise InvalidDatasetError(f"{names} holds no texts; put one on each line")
    if options.label_column and not titles:
        raise InvalidDatasetError(
            f"{names} has no column {options.label_column!r}; "
            f"choose from {listed(tables[0].titles or ['its number, from 1'])}"
        )
    return _contents(records, titles, options, remarks)


def _records(
    table: Table, texts: list[int], labels: list[int], splits: int | None
) -> Iterator[Record]:
    usual = _split_of(table.name) or "train"
    for row in table.rows:
        place = f"{table.name} line {row.line}"
        split = usual if splits is None else labelling.stated_split(row[splits], place)
        cells = tuple(labelling.plain_label(row[column]) for column in labels)
        yield Record(tuple(row[column] for column in texts), Entry(cells, split, place))


def _contents(
    records: list[Record], titles: list[str], options: DatasetOptions, remarks: Remarks
) -> Contents:
    entries = {place: record.entry for place, record in enumerate(records) if record.entry.cells}
    contents, labels = _labels(entries, titles, options, remarks)
    numbers = [number(name) for name in contents.classes]
    grades = None if None in numbers else np.array(numbers)
    members: dict[str | None, list[int]] = defaultdict(list)
    for place, record in enumerate(records):
        members[record.entry.split].append(place)
    for split in (split for split in ORDER if split in members):
        labelled = [place for place in members[split] if place in labels]
        remarks.skip("texts with no label", len(members[split]) - len(labelled or members[split]))
        texts = np.array([records[place].texts for place in labelled or members[split]], object)
        values = [labels[place] for place in labelled]
        contents.splits[split] = _samples(texts, values, grades, numeric=bool(contents.task))
    return contents


def _samples(texts: Any, values: list[Any], grades: Any, *, numeric: bool) -> Samples:
    if not values:
        return Texts(inputs=texts)
    if numeric:
        return Texts(inputs=texts, targets=np.array(values, np.float32))
    return Texts(inputs=texts, labels=np.array(values), grades=grades)


def _labels(
    entries: dict[int, Entry], titles: list[str], options: DatasetOptions, remarks: Remarks
) -> tuple[Contents, dict[int, Any]]:
    """The task and classes, and for each record that has one, its class's place or its targets."""
    places = [entry.place for entry in entries.values()]
    found: Targets | None
    if len(titles) > 1:
        found = of_columns(titles, [entry.cells for entry in entries.values()], places)
    else:
        entries = labelling.without_blanks(entries, options, remarks)
        cells = [entry.label for entry in entries.values()]
        if not any(cells):
            return Contents({}), {}
        found = of_column(cells, places, heading("".join(titles)), options.classes)
    if found is None:
        return _classes(entries, options.classes)
    rows = {place: row for place, row in zip(entries, found.rows, strict=True) if row is not None}
    if found.classes and all(sum(row) == 1 for row in rows.values()):  # one-hot columns
        return Contents({}, found.classes), {place: row.index(1) for place, row in rows.items()}
    return Contents({}, found.classes, task=found.task), rows


def _classes(
    entries: Mapping[int, Entry], given: Sequence[str] | None
) -> tuple[Contents, dict[int, Any]]:
    labelled = {place: entry for place, entry in entries.items() if entry.label}
    counts = Counter(entry.label for entry in labelled.values())
    labelling.refuse_stray_text(counts, labelled.values())
    spelling = labelling.spellings(counts)
    classes, position = unite([{*spelling.values()}], given)
    return Contents({}, classes), {n: position[spelling[e.label]] for n, e in labelled.items()}
