"""The CSV layout: labels, and perhaps splits, come from tables that name the images."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from secateur.data.dataset import Contents, Remarks
from secateur.data.images import SUFFIXES
from secateur.data.layouts.folders import class_names
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.layouts.sheet import ImageIndex, Row, Sheet, heading, whole_number
from secateur.data.layouts.targets import Targets, flag, of_column, of_columns
from secateur.data.splits import split_named, split_within
from secateur.data.survey import Survey
from secateur.spec.base import suggest
from secateur.spec.class_names import fold, listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_LABEL_HEADING = re.compile(r"(class ?)?(labels?|class|category|target|y) ?(name|id|index|idx)?")
_NO_LABEL = re.compile(r"[-?]?|NA|(?i:n/a|nan|null)|#N/A|#[A-Z/0]+[!?]")


T = TypeVar("T")


class Entry(NamedTuple):
    cells: tuple[str, ...]
    """Its label, or one cell for each label column."""
    split: str | None
    place: str

    @property
    def label(self) -> str:
        return ", ".join(self.cells)

    def __str__(self) -> str:
        return f"{self.label!r}{f' for {self.split}' if self.split else ''} at {self.place}"


def read_table(survey: Survey) -> Contents | None:
    names = [
        name
        for name in survey.others
        # Kaggle's sample submission lists the test images with made-up labels.
        if name.lower().endswith((".csv", ".tsv")) and "submission" not in _stem(name)
    ]
    if not names or not survey.images:
        return None
    # Nothing is counted as left out here, since a row may name an image in any folder.
    groups = by_split(folders_of(survey.images), Remarks())
    has_folders = any(any(class_names(group).values()) for group in groups.values())
    split_of = {file: split for split, group in groups.items() for file in group}
    entries, headings = _read_sheets(
        names, survey, split_of if len(groups) > 1 else {}, has_folders
    )

    def splits_of(labels: Mapping[int, T]) -> dict[str, dict[int, T | None]]:
        splits: dict[str, dict[int, T | None]] = defaultdict(dict)
        for file in survey.images.values():
            stated = entries[file].split if file in entries else None
            splits[stated or split_of.get(file, "train")][file] = labels.get(file)
        return splits

    found = _targets(entries.values(), headings, survey)
    if found and found.classes and all(row is None or sum(row) == 1 for row in found.rows):
        hot = (
            found.classes[row.index(1)] if row else None for row in found.rows
        )  # one-hot columns
        return survey.classified(splits_of(dict(zip(entries, hot, strict=True))), found.classes)
    if found:
        samples = survey.with_targets(splits_of(dict(zip(entries, found.rows, strict=True))))
        return Contents(samples, found.classes, task=found.task)
    entries = without_blanks(entries, survey.options, survey.remarks)
    counts = Counter(entry.label for entry in entries.values() if entry.label)
    if not counts:
        _remark_on_unused(names, survey, has_folders)
        return None
    refuse_stray_text(counts, entries.values())
    spelling = spellings(counts)
    return survey.classified(splits_of({f: spelling.get(e.label) for f, e in entries.items()}))


def _targets(entries: Collection[Entry], headings: list[str], survey: Survey) -> Targets | None:
    places = [entry.place for entry in entries]
    if len(headings) > 1:
        return of_columns(headings, [entry.cells for entry in entries], places)
    if not entries:
        return None
    cells = ["" if _NO_LABEL.fullmatch(entry.label) else entry.label for entry in entries]
    return of_column(cells, places, heading("".join(headings)), survey.options.classes)


def without_blanks(
    entries: dict[int, Entry], options: DatasetOptions, remarks: Remarks
) -> dict[int, Entry]:
    """`NA`, `-` and their like mean no label, unless `classes` names them."""
    named = options.classes or ()
    blanks = {e.label for e in entries.values() if _NO_LABEL.fullmatch(e.label)} - {"", *named}
    if blanks:
        remarks.notes.append(
            f"{listed(sorted(blanks))} is taken for no label. To keep it, list it in `classes`."
        )
    return {f: e._replace(cells=("",)) if e.label in blanks else e for f, e in entries.items()}


def _read_sheets(
    names: list[str], survey: Survey, split_of: Mapping[int, str], has_folders: bool
) -> tuple[dict[int, Entry], list[str]]:
    """Each image's entry, and the headings of the label columns as they are written."""
    index = ImageIndex(survey.images)
    parsed = (Sheet.parse(name, survey.read_text(name), index) for name in names)
    sheets, option = list(filter(None, parsed)), survey.options.label_column
    stated = [option] if isinstance(option, str) else list(option or ())
    headings = [name for sheet in sheets for name in sheet.headings]
    for column in stated:
        if heading(column) not in headings:
            hint = suggest(heading(column), headings) if headings else "add a header"
            raise InvalidDatasetError(f"{listed(names)} has no column {column!r}; {hint}")
    # Guess at a label column only where neither a heading nor class folders give the labels.
    guess = not any(map(_headed_as_labels, sheets))
    guess &= not has_folders or survey.options.layout == "csv"
    entries: dict[int, Entry] = {}
    titles: list[str] = []
    for sheet in sheets:
        columns = _label_columns(sheet, stated, guess=guess or not (has_folders or sheet.headings))
        if not columns:
            continue
        own = [sheet.titles[column] if sheet.titles else "" for column in columns]
        titles = titles or own
        if len(titles) > 1 or len(own) > 1:
            if sorted(map(heading, own)) != sorted(map(heading, titles)):
                raise InvalidDatasetError(
                    f"{sheet.name} lacks the label columns {listed(titles)}; add them"
                )
            columns = [sheet.headings.index(heading(title)) for title in titles]
        survey.use(sheet.name)
        for file, entry in _entries(sheet, columns, index, split_of, survey):
            first = entries.setdefault(file, entry)
            if (fold(first.label), first.split) != (fold(entry.label), entry.split):
                raise InvalidDatasetError(
                    f"{survey.tree.names[file]} is {first} and {entry}; "
                    "give each image one label and one split"
                )
    return entries, titles


def _stem(name: str) -> str:
    return PurePosixPath(name).stem.lower()


def _remark_on_unused(names: list[str], survey: Survey, has_folders: bool) -> None:
    if not has_folders and any("label" in _stem(name) for name in names):
        raise InvalidDatasetError(
            f"{listed(names)} gives no image a label; it needs a column of file names such as "
            f"{next(iter(survey.images))!r} and a column of labels, or else layout='unlabelled'"
        )
    survey.remarks.notes.append(
        f"No labels were taken from {listed(names)}. If it has them, state `label_column`."
    )


def _label_columns(sheet: Sheet, stated: list[str], *, guess: bool) -> list[int]:
    """With `guess`, the only spare column counts whatever its heading, and so do several flags."""
    if stated:
        return [
            sheet.headings.index(name) for name in map(heading, stated) if name in sheet.headings
        ]
    headed = _headed_as_labels(sheet)
    columns = headed or (_spare_columns(sheet) if guess else [])
    if len(columns) <= 1 or (headed and _are_equivalent(sheet, headed)):
        return columns[:1]
    cells = (row[column] for row in sheet.rows for column in columns)
    if sheet.headings and not headed and all(flag(cell or "0") is not None for cell in cells):
        return columns
    if not sheet.headings:
        raise InvalidDatasetError(f"{sheet.name} has several columns; add a header with 'label'")
    raise InvalidDatasetError(
        f"{sheet.name} has several columns that could be the label "
        f"({listed([sheet.headings[column] for column in columns])}); state `label_column`"
    )


def _headed_as_labels(sheet: Sheet) -> list[int]:
    return [column for column, name in enumerate(sheet.headings) if _LABEL_HEADING.fullmatch(name)]


def _spare_columns(sheet: Sheet) -> list[int]:
    """The columns other than the file, the split, and the unnamed index that pandas writes."""
    columns = [column for column, name in enumerate(sheet.headings) if name]
    if not columns:
        ((width, _),) = Counter(len(row.cells) for row in sheet.rows).most_common(1)
        columns = list(range(width))
    return sorted(set(columns) - {sheet.files, _split_column(sheet)})


def _are_equivalent(sheet: Sheet, columns: list[int]) -> bool:
    """Whether the columns map one to one, as a class's number and its name do."""
    combinations = {tuple(row[column] for column in columns) for row in sheet.rows}
    return all(len(set(values)) == len(combinations) for values in zip(*combinations, strict=True))


def _split_column(sheet: Sheet) -> int | None:
    if "split" in sheet.headings:
        return sheet.headings.index("split")
    rows = sheet.rows[:1000]
    for column in range(len(sheet.headings) or len(rows[0].cells)):
        named = sum(bool(split_named(heading(row[column]))) for row in rows)
        if 2 * named > len(rows) and column not in _headed_as_labels(sheet):
            return column
    return None


def _entries(
    sheet: Sheet, columns: list[int], index: ImageIndex, split_of: Mapping[int, str], survey: Survey
) -> Iterator[tuple[int, Entry]]:
    """Each row's image and label. The split comes from a column, the folder or the sheet's name."""
    splits, missing = _split_column(sheet), []
    usual = split_within(_stem(sheet.name)) or split_named(PurePosixPath(sheet.name).parent.name)
    for row in sheet.rows:
        place, cell = f"{sheet.name} line {row.line}", row[sheet.files]
        files = index.find(cell)
        if not files:
            # Other rows are totals or comments.
            if cell.lower().endswith(SUFFIXES) or whole_number(cell) is not None:
                missing.append(cell)
            continue
        _check_cells(row, columns[-1], sheet, place)
        stated = None if splits is None else stated_split(row[splits], place)
        if len(files) > 1:
            files = [file for file in files if split_of.get(file, "") == (stated or usual)]
        if len(files) != 1:
            raise InvalidDatasetError(f"{place}: {cell!r} fits several images; give its full path")
        split = stated or split_of.get(files[0]) or usual
        yield files[0], Entry(tuple(plain_label(row[column]) for column in columns), split, place)
    if missing:
        survey.remarks.skip("rows with no image", len(missing))
        survey.remarks.notes.append(f"{sheet.name} names missing images: {listed(missing)}.")


def _check_cells(row: Row, column: int, sheet: Sheet, place: str) -> None:
    if sheet.headings and len(row.cells) > len(sheet.headings):
        raise InvalidDatasetError(
            f"{place} has more cells than the header; quote any value that holds the delimiter"
        )
    if any(suffix in row[column].lower() for suffix in SUFFIXES) and "\n" in row[column]:
        raise InvalidDatasetError(f"{place} ends a label of several lines; close its quote")


def stated_split(cell: str, place: str) -> str:
    if split := split_named(heading(cell)):
        return split
    raise InvalidDatasetError(f"{place} has the split {cell!r}; write train, val or test")


def plain_label(cell: str) -> str:
    if (number := whole_number(cell)) is not None:
        return str(number)
    return " ".join(cell.split())


def refuse_stray_text(counts: Counter[str], entries: Iterable[Entry]) -> None:
    """Refuse a stray word among numeric labels: as a class it would renumber all the others."""
    words = [label for label in counts if not label.isdecimal()]
    if words and all(counts[word] == 1 for word in words) and 10 * len(words) <= counts.total():
        entry = next(entry for entry in entries if entry.label == words[0])
        raise InvalidDatasetError(f"the label {entry} stands alone among numbers; correct it")


def spellings(counts: Counter[str]) -> dict[str, str]:
    """Map each label to its commonest spelling. Single letters stay case-sensitive."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(fold(label) if len(label) > 1 else label, label)
        for label, _ in counts.most_common()
    }
