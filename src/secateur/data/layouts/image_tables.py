"""The `csv` layout: labels, and perhaps splits, come from tables that name the images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from secateur.data.dataset import Contents, Remarks
from secateur.data.image_index import ImageIndex
from secateur.data.images import SUFFIXES
from secateur.data.layouts.folders import class_names
from secateur.data.layouts.paths import by_split, folders_of
from secateur.data.partition import ORDER
from secateur.data.survey import Survey
from secateur.data.tables import columns
from secateur.data.tables.files import KINDS, has_suffix, read_tables
from secateur.data.tables.labels import Cells, Entry, LabelReader
from secateur.data.tables.table import Hints, Table, heading
from secateur.spec.class_names import fold, listed
from secateur.spec.errors import InvalidDatasetError

_MOST_JSON_FILES = 64  # more than this are one for each image


def read_image_tables(survey: Survey) -> Contents | None:
    names = [name for name in survey.others if has_suffix(name, sum(KINDS[:3], ()))]
    # Kaggle's sample submission lists the test images with made-up labels.
    return _read([name for name in names if "submission" not in _stem(name)], survey)


def read_json_tables(survey: Survey) -> Contents | None:
    """Tried after the layouts of boxes, since most JSON files beside images are not tables."""
    names = [name for name in survey.others if has_suffix(name, ".json")]
    return _read(names, survey) if len(names) <= _MOST_JSON_FILES else None


def _read(names: list[str], survey: Survey) -> Contents | None:
    if not names or not survey.images:
        return None
    # Nothing is counted as left out here, since a row may name an image in any folder.
    groups = by_split(folders_of(survey.images), Remarks())
    has_folders = any(any(class_names(group).values()) for group in groups.values())
    split_of = {file: split for split, group in groups.items() for file in group}
    reader = LabelReader(survey.options, survey.remarks)
    found = _entries(names, survey, reader, split_of, has_folders)
    files = list(survey.images.values())
    reader.entries = [found.get(file) or Entry((), split_of.get(file, "train")) for file in files]
    labels = reader.read()
    if not len(labels.values):
        if not has_folders and any(map(_is_for_labels, names)):
            raise InvalidDatasetError(
                f"{listed(names)} gives no image a label; it needs a column of file names such as "
                f"{next(iter(survey.images))!r} and a column of labels, or else layout='unlabelled'"
            )
        if unused := [name for name in names if not (has_folders and has_suffix(name, ".json"))]:
            survey.remarks.notes.append(
                f"No labels were taken from {listed(unused)}. If it has them, state `label_column`."
            )
        return None
    shapes, members = survey.measure(files), defaultdict(list)
    for place, entry in enumerate(reader.entries):
        if files[place] in shapes:
            members[entry.split].append(place)
    splits = {
        split: labels.attach(survey.files([files[n] for n in own], shapes), own, survey.remarks)
        for split in ORDER
        if (own := members[split])
    }
    return Contents(splits, labels.classes, task=labels.task)


def _entries(
    names: list[str],
    survey: Survey,
    reader: LabelReader,
    split_of: Mapping[int, str],
    has_folders: bool,
) -> dict[int, Entry]:
    index, stated = ImageIndex(survey.images), columns.stated_labels(survey.options)
    tables, wanted = list(_tables(names, survey, index, has_folders)), {*map(heading, stated)}
    if tables and not any(wanted <= {*table.headings} for _, table, _ in tables):
        columns.named_columns(tables[0][1], stated)
    # An unknown heading is the label only where neither another nor class folders give one.
    guess = not any(columns.headed(table, columns.CLASS) for _, table, _ in tables)
    guess &= not has_folders or survey.options.layout == "csv"
    entries: dict[int, Entry] = {}
    divided = len({*split_of.values()}) > 1  # one folder for all says less than a table's name
    for name, table, files in tables:
        own = columns.named_columns(table, stated) if wanted <= {*table.headings} else []
        split_column, splits = columns.row_splits(table, [files, *own])
        if not stated:
            free = guess or not (has_folders or table.titles)
            own = _label_columns(table, [files, split_column], guess=free)
        if not own:
            continue
        survey.use(name)
        rows = zip(table.columns[files], reader.cells_of(table, own), splits, strict=True)
        missing = []
        for line, (cell, cells, split) in zip(table.lines, rows, strict=True):
            if not (found := index.named(cell)):
                if line != table.lines[-1] or cell.lower().endswith(SUFFIXES) or cell.isdecimal():
                    missing.append(cell)  # any other last row is a footer
                continue
            file = index.nearest(found, cell, f"{split}/{name}" if split else name)
            folder = split_of.get(file, "train")
            split = split or (folder if divided and file in split_of else table.split) or folder
            entry = Entry(cells, split, name, line)
            first = entries.setdefault(file, entry)
            if (_folded(first.cells), first.split) != (_folded(cells), entry.split):
                both = (
                    f"{', '.join(e.cells)!r} for {e.split} at {e.place}" for e in (first, entry)
                )
                raise InvalidDatasetError(
                    f"{survey.tree.names[file]} is {' and '.join(both)}; give each image one row, "
                    "with any tags in one cell. Boxes are read from COCO, YOLO or VOC files"
                )
        if missing:
            survey.remarks.skip("rows with no image", len(missing))
            survey.remarks.notes.append(f"{name} names missing images: {listed(missing)}.")
    return entries


def _tables(
    names: list[str], survey: Survey, index: ImageIndex, has_folders: bool
) -> Iterator[tuple[str, Table, int]]:
    """Each table that names images, with its file and the column that does."""
    stated = {*map(heading, columns.stated_labels(survey.options))}
    hints = Hints(
        survey.tree.settings,
        lambda h: h in stated or bool(columns.FILE.fullmatch(h) or columns.CLASS.fullmatch(h)),
        lambda cell: cell.lower().endswith(SUFFIXES) or bool(index.named(cell)),
    )
    for name in names:
        try:
            tables = read_tables(name, survey, hints)
        except InvalidDatasetError:
            if has_suffix(name, ".json") and (has_folders or not _is_for_labels(name)):
                continue
            raise
        for table in tables:
            if (files := _file_column(table, index)) is not None:
                yield name, table, files


def _file_column(table: Table, index: ImageIndex) -> int | None:
    """The column that best matches the images' names. Row numbers and labels may match too."""
    merits = {}
    for column, cells in enumerate(table.columns):
        if found := [cell for cell in {*cells} if index.named(cell)]:
            extension = any(cell.lower().endswith(SUFFIXES) for cell in found)
            merits[column] = extension, column in columns.headed(table, columns.FILE), len(found)
    if len(several := [column for column, merit in merits.items() if merit[0]]) > 1:
        first, second = ([*map(index.named, table.columns[n])] for n in several[:2])
        if any(a and b and not a & b for a, b in zip(first, second, strict=True)):
            raise InvalidDatasetError(
                f"{table.name} has images in several columns ({listed(table.titles_of(several))}); "
                "keep one, or call them `image` and `mask`, or `input` and `target`"
            )
    return max(merits, key=merits.__getitem__, default=None)


def _label_columns(table: Table, taken: list[int | None], *, guess: bool) -> list[int]:
    if headed := [n for n in columns.headed(table, columns.CLASS) if n not in taken]:
        if "x" in table.headings and "y" in table.headings:  # a point, and no class
            headed = columns.spare_columns(table, taken) if len(headed) == 1 else headed
        return columns.one_label(table, headed, by_heading=True)
    others = [n for n, name in enumerate(table.headings) if name and n not in taken]
    found = columns.spare_columns(table, taken) if others[1:] else others
    found = [n for n in found if not columns.is_about_rows(table, n)]
    return columns.one_label(table, found if guess else [], by_heading=False)


def _folded(cells: Cells) -> list[str]:
    return [*map(fold, cells)]


def _is_for_labels(name: str) -> bool:
    return any(word in _stem(name) for word in ("label", "instances", "coco"))


def _stem(name: str) -> str:
    return PurePosixPath(name).stem.lower()
