"""Images whose labels, and perhaps splits, stand in CSV files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from secateur.data.classes import fold, listed
from secateur.data.dataset import Contents, Remarks
from secateur.data.images import SUFFIXES
from secateur.data.layouts.folders import class_names
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.layouts.sheet import ImageIndex, Row, Sheet, heading, whole_number
from secateur.data.splits import split_named, split_within
from secateur.data.survey import Survey
from secateur.spec.base import suggest
from secateur.spec.errors import InvalidDatasetError

_LABEL_HEADING = re.compile(r"(class ?)?(labels?|class|category|target|y) ?(name|id|index|idx)?")
_NO_LABEL = re.compile(r"[-?]?|NA|(?i:n/a|nan|null)|#N/A|#[A-Z/0]+[!?]")


class Entry(NamedTuple):
    label: str
    split: str | None
    place: str

    def __str__(self) -> str:
        return f"{self.label!r}{f' for {self.split}' if self.split else ''} at {self.place}"


def read_table(survey: Survey) -> Contents | None:
    names = [
        name
        for name in survey.others
        # Kaggle's sample submission lists the test images with made-up labels.
        if name.lower().endswith((".csv", ".tsv")) and "submission" not in name.lower()
    ]
    if not names or not survey.images:
        return None
    # Nothing is counted as left out here, since a row may name an image in any folder.
    groups = by_split(folders_of(survey.images), Remarks())
    has_folders = any(any(class_names(group).values()) for group in groups.values())
    split_of = {file: split for split, group in groups.items() for file in group}
    entries = _read_sheets(names, survey, split_of if len(groups) > 1 else {}, has_folders)
    counts = Counter(entry.label for entry in entries.values() if entry.label)
    if not counts:
        _remark_on_unused(names, survey, has_folders)
        return None
    _refuse_stray_text(counts, entries.values())
    spelling = _spellings(counts)
    splits: dict[str, dict[int, str | None]] = defaultdict(dict)
    for file in survey.images.values():
        entry = entries.get(file)
        split = (entry and entry.split) or split_of.get(file, "train")
        splits[split][file] = spelling.get(entry.label) if entry else None
    return survey.classified(splits)


def _read_sheets(
    names: list[str], survey: Survey, split_of: Mapping[int, str], has_folders: bool
) -> dict[int, Entry]:
    index = ImageIndex(survey.images)
    entries: dict[int, Entry] = {}
    for name in names:
        sheet = Sheet.parse(name, survey.tree.read(survey.others[name]), index)
        if sheet is None or (column := _label_column(sheet, survey, has_folders)) is None:
            continue
        survey.use(name)
        for file, entry in _entries(sheet, column, index, split_of, survey):
            first = entries.setdefault(file, entry)
            if (fold(first.label), first.split) != (fold(entry.label), entry.split):
                raise InvalidDatasetError(
                    f"{survey.tree.names[file]} is {first} and {entry}; "
                    "give each image one label and one split"
                )
    return entries


def _remark_on_unused(names: list[str], survey: Survey, has_folders: bool) -> None:
    if not has_folders and any("label" in name.lower() for name in names):
        raise InvalidDatasetError(
            f"{listed(names)} gives no image a label; it needs a column of file names such as "
            f"{next(iter(survey.images))!r} and a column of labels, or else layout='unlabelled'"
        )
    survey.remarks.notes.append(
        f"No labels were taken from {listed(names)}. If it has them, state `label_column`."
    )


def _label_column(sheet: Sheet, survey: Survey, has_folders: bool) -> int | None:
    if stated := survey.options.label_column:
        if heading(stated) in sheet.headings:
            return sheet.headings.index(heading(stated))
        if len(sheet.headings) == 1 or split_within(sheet.name) == "test":
            return None
        hint = suggest(heading(stated), sheet.headings) if sheet.headings else "it has no header"
        raise InvalidDatasetError(f"{sheet.name} has no column {stated!r}; {hint}")
    width = len(sheet.headings) or Counter(len(row.cells) for row in sheet.rows).most_common()[0][0]
    others = [c for c in range(width) if c not in (sheet.files, _split_column(sheet))]
    known = []
    if sheet.headings:
        others = [column for column in others if sheet.headings[column]]  # Not pandas's index.
        known = [column for column in others if _LABEL_HEADING.fullmatch(sheet.headings[column])]
    if known:
        others = known
    elif has_folders and survey.options.layout is None:
        return None
    if not others:
        return None
    # A class's name beside its number says the same thing twice.
    rows = [row for row in sheet.rows if row[others[0]]]
    pairings = len({tuple(row[column] for column in others) for row in rows})
    if len(others) == 1 or (
        known and all(len({row[c] for row in rows}) == pairings for c in others)
    ):
        return others[0]
    if not sheet.headings:
        raise InvalidDatasetError(f"{sheet.name} has several columns; add a header with 'label'")
    raise InvalidDatasetError(
        f"{sheet.name} has several columns that could be the label "
        f"({listed([sheet.headings[column] for column in others])}); state `label_column`"
    )


def _split_column(sheet: Sheet) -> int | None:
    rows = sheet.rows[:1000]
    for column in range(len(sheet.headings) or len(rows[0].cells)):
        is_label = sheet.headings and _LABEL_HEADING.fullmatch(sheet.headings[column])
        named = sum(bool(split_named(heading(row[column]))) for row in rows)
        if sheet.headings[column : column + 1] == ["split"] or (
            2 * named > len(rows) and not is_label
        ):
            return column
    return None


def _entries(
    sheet: Sheet, column: int, index: ImageIndex, split_of: Mapping[int, str], survey: Survey
) -> Iterator[tuple[int, Entry]]:
    """A split is named by a column, else by the image's folder, else by the sheet's name."""
    splits, missing = _split_column(sheet), []
    usual = split_within(sheet.name.rpartition("/")[2]) or split_within(sheet.name)
    for row in sheet.rows:
        place, cell = f"{sheet.name} line {row.line}", row[sheet.files]
        files = index.find(cell)
        if not files:
            if (
                cell.lower().endswith(SUFFIXES) or whole_number(cell) is not None
            ):  # Not a total or a comment.
                missing.append(cell)
            continue
        _check_cells(row, column, sheet, place)
        stated = None if splits is None else _stated_split(row[splits], place)
        if len(files) > 1:
            files = [file for file in files if split_of.get(file, "") == (stated or usual)]
        if len(files) != 1:
            raise InvalidDatasetError(f"{place}: {cell!r} fits several images; give its full path")
        split = stated or split_of.get(files[0]) or usual
        yield files[0], Entry(_label(row[column]), split, place)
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


def _stated_split(cell: str, place: str) -> str:
    if split := split_named(heading(cell)):
        return split
    raise InvalidDatasetError(f"{place} has the split {cell!r}; write train, val or test")


def _label(cell: str) -> str:
    if (number := whole_number(cell)) is not None:
        return str(number)
    return "" if _NO_LABEL.fullmatch(cell) else " ".join(cell.split())


def _refuse_stray_text(counts: Counter[str], entries: Iterable[Entry]) -> None:
    """One word among numbers would become a class, and change what every number means."""
    words = [label for label in counts if not label.isdecimal()]
    if words and all(counts[word] == 1 for word in words) and 10 * len(words) <= counts.total():
        entry = next(entry for entry in entries if entry.label == words[0])
        raise InvalidDatasetError(f"the label {entry} stands alone among numbers; correct it")


def _spellings(counts: Counter[str]) -> dict[str, str]:
    """Typed labels vary in case, and the commonest spelling wins. Single letters stay apart."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(fold(label) if len(label) > 1 else label, label)
        for label, _ in counts.most_common()
    }
